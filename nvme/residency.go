package nvme

import (
	"errors"
	"math/rand/v2"

	"golang.org/x/sys/unix"
)

// residency is how much of an extent the page cache holds.
type residency int

const (
	cold   residency = iota // half or less: read it all from the disk
	mixed                   // most of it, or nobody asked: let pread fetch the rest
	cached                  // all of it
)

// probe is a way to ask the kernel what is cached.
type probe int

const (
	noProbe probe = iota
	byCachestat
	byMincore
	bySampling
)

// chooseProbe returns the cheapest probe that tells the truth about this file.
func (f *File) chooseProbe(filesystem uint32) probe {
	// On overlayfs the pages belong to the file underneath, where cachestat does not look.
	if filesystem != unix.OVERLAYFS_SUPER_MAGIC {
		if _, err := f.sys.cachestat(f.fd, 0, 1); err == nil {
			return byCachestat
		}
	}
	if f.mapping != nil && f.mincoreIsHonest() {
		return byMincore
	}
	return bySampling
}

// mincoreIsHonest asks about a page far past the end of the file. To a user who
// neither owns the file nor may write it, mincore calls every page resident.
func (f *File) mincoreIsHonest() bool {
	const far = 1 << 30
	beyond, err := f.sys.mmap(f.file, (f.Size()/far+2)*far, pageSize)
	if err != nil {
		return false
	}
	pages, err := f.sys.mincore(beyond)
	return errors.Join(err, beyond.Unmap()) == nil && pages == 0
}

func (f *File) residency(e extent) residency {
	if f.probe == noProbe || e.len() == 0 {
		return mixed
	}
	e = e.aligned(pageSize)
	var (
		have int64
		err  error
	)
	switch f.probe {
	case byCachestat:
		have, err = f.sys.cachestat(f.fd, e.start, e.len())
	case byMincore:
		have, err = f.sys.mincore(f.mapping[e.start:e.end])
	default:
		return f.sample(e)
	}
	switch pages := (e.len() + pageSize - 1) / pageSize; {
	case err != nil:
		return f.sample(e)
	case have >= pages:
		return cached
	case 2*have > pages:
		return mixed
	}
	return cold
}

// sample tries a byte in each half of e. A miss makes the kernel fetch that
// page, so the places are random: the same ones would look cached next time.
// A filesystem that cannot tell, such as tmpfs, counts as cached.
func (f *File) sample(e extent) residency {
	half := (e.len() + 1) / 2
	for _, off := range [...]int64{e.start + rand.Int64N(half), e.end - 1 - rand.Int64N(half)} {
		if errors.Is(f.sys.preadNoWait(f.fd, off), unix.EAGAIN) {
			return cold
		}
	}
	return cached
}
