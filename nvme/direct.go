package nvme

import (
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// sector is the alignment of a direct read's offset, length and memory.
const sector = 4096

// tailSize bounds what of a direct read does not fit in its destination: under
// a sector at each end of the range, and under one at each end of the memory.
const tailSize = 4 * sector

var tails = sync.Pool{New: func() any { return new([tailSize + sector]byte) }}

// directFile is a File's second descriptor, opened with O_DIRECT at first need.
type directFile struct {
	opened  sync.Once
	file    *os.File // nil if it could not be opened
	fd      int
	refused atomic.Bool
}

func (d *directFile) close() error {
	if d.file == nil {
		return nil
	}
	return d.file.Close()
}

// openDirect prefers /proc, which reaches our inode even after its name has
// gone to another file.
func (f *File) openDirect() {
	for _, path := range []string{"/proc/self/fd/" + strconv.Itoa(f.fd), f.name} {
		file, id, err := openRegular(f.sys, path, unix.O_DIRECT)
		if err != nil {
			continue
		}
		if id.device == f.watch.opened.device && id.inode == f.watch.opened.inode {
			f.direct.file, f.direct.fd = file, int(file.Fd())
			return
		}
		file.Close()
	}
}

func (f *File) giveUpDirect() {
	if f.direct.refused.CompareAndSwap(false, true) {
		f.counters.DirectFallbacks.Inc()
		f.advise(0, 0, unix.FADV_NORMAL)
	}
}

// readDirect fills dst, of at least minDirect bytes, past the page cache, and
// reports whether it could. It reads the enclosing sectors into the aligned
// interior of dst and a small tail, then shifts the bytes into place.
func (f *File) readDirect(dst []byte, off int64) bool {
	f.direct.opened.Do(f.openDirect)
	if f.direct.file == nil {
		return false
	}
	pooled := tails.Get().(*[tailSize + sector]byte)
	defer tails.Put(pooled)

	lead := int(off % sector)
	need := lead + len(dst)
	body := alignedInterior(dst)
	tail := alignedInterior(pooled[:])[:(need+sector-1)&^(sector-1)-len(body)]
	for done := 0; done < need; {
		n, err := uninterrupted(func() (int, error) {
			return f.sys.preadv(f.direct.fd, body[min(done, len(body)):], tail[max(done-len(body), 0):],
				off+int64(done-lead))
		})
		if done+n < need {
			n &^= sector - 1 // a short read can only be resumed at a sector
		}
		if err != nil || n == 0 {
			return false
		}
		done += n
	}
	copy(dst[copy(dst, body[lead:]):], tail)
	return true
}

// alignedInterior returns the whole sectors of memory inside b.
func alignedInterior(b []byte) []byte {
	b = b[-uintptr(unsafe.Pointer(&b[0]))%sector:]
	return b[:len(b)&^(sector-1)]
}
