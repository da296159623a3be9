package nvme

import (
	"errors"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/edsrzf/mmap-go"
	"golang.org/x/sys/unix"
)

// badPages maps another file in place of the one asked for. Cutting that one
// short makes real faults, while the file that is read does not change.
type badPages struct {
	*fakeKernel
	other *os.File
}

func (k badPages) mmap(_ *os.File, off, n int64) (mmap.MMap, error) {
	return k.fakeKernel.mmap(k.other, off, n)
}

func TestAMappedPageThatCannotBeReadIsNoSignal(t *testing.T) {
	path, _ := writeRandom(t, mib)
	other, err := os.Open(path)
	must(t, err)
	defer other.Close()
	k := &fakeKernel{cachedShare: 1}
	f := newFixture(t, badPages{k, other}, Auto, mib)
	f.check(t, f.whole())
	f.wantDelivered(t, delivered{mapped: mib})

	must(t, os.Truncate(path, mib/2))
	k.script = failing(unix.EIO, "pread")
	strided := Span{Dst: make([]byte, 8*100), Off: 1, Run: 100, Stride: mib / 8}
	for _, s := range []Span{f.whole(), strided} {
		if err := f.Read(s); !errors.Is(err, unix.EIO) || !strings.Contains(err.Error(), f.Name()) {
			t.Errorf("got %v", err)
		}
	}
	k.script = nil
	f.check(t, f.whole())
	f.wantDelivered(t, delivered{mapped: mib, buffered: mib})
}

func TestAnOverwriteBetweenTwoPartsOfAReadIsAnError(t *testing.T) {
	for _, call := range []string{"pread", "preadv"} {
		k := &fakeKernel{maxRead: mib / 4}
		f := newFixture(t, k, map[string]Mode{"pread": Buffered, "preadv": Auto}[call], mib)
		k.script = func(name string, nth int) error {
			if name == call && nth == 2 {
				overwriteKeepingMtime(t, f.Name())
			}
			return nil
		}
		if err := f.Read(f.whole()); !errors.Is(err, ErrChanged) {
			t.Errorf("%s: got %v", call, err)
		}
	}
}

// distant holds every read until its server answers.
type distant struct {
	*fakeKernel
	asked  atomic.Int64
	answer chan struct{}
}

func (k *distant) pread(fd int, dst []byte, off int64) (int, error) {
	k.asked.Add(1)
	<-k.answer
	return k.fakeKernel.pread(fd, dst, off)
}

func (k *distant) preadv(fd int, first, second []byte, off int64) (int, error) {
	k.asked.Add(1)
	<-k.answer
	return k.fakeKernel.preadv(fd, first, second, off)
}

func TestNetworkReadsAreWholeAndOverlap(t *testing.T) {
	const readers = 4
	for _, magic := range []uint32{unix.NFS_SUPER_MAGIC, unix.FUSE_SUPER_MAGIC} {
		for cachedShare, want := range []delivered{{direct: readers * mib}, {buffered: readers * mib}} {
			synctest.Test(t, func(t *testing.T) {
				k := &distant{fakeKernel: &fakeKernel{magic: magic, cachedShare: float64(cachedShare)}, answer: make(chan struct{})}
				f := newFixture(t, k, Auto, readers*mib)
				var reads sync.WaitGroup
				for i := range int64(readers) {
					reads.Go(func() { f.check(t, Span{Dst: make([]byte, mib), Off: i * mib}) })
				}
				synctest.Wait()
				together := k.asked.Load()
				close(k.answer)
				reads.Wait()
				if all := k.asked.Load(); together != readers || all != readers {
					t.Errorf("%d reads took %d calls, %d of them together", readers, all, together)
				}
				f.wantDelivered(t, want)
			})
		}
	}
}
