package nvme

import (
	"os"
	"os/signal"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/diskfault"
	"github.com/tierstore/tierstore/stats"
)

// Samba and the NFS server hold such leases on the files that they export.
func TestOpenWaitsForALeaseToBeGivenUp(t *testing.T) {
	path, _ := writeRandom(t, 10)
	holder, err := os.Open(path)
	must(t, err)
	defer holder.Close()
	asked := make(chan os.Signal, 1)
	signal.Notify(asked, unix.SIGIO)
	defer signal.Stop(asked)
	if _, err := unix.FcntlInt(holder.Fd(), unix.F_SETLEASE, unix.F_WRLCK); err != nil {
		t.Skipf("the filesystem grants no lease: %v", err)
	}
	go func() {
		select {
		case <-asked:
			holder.Close()
		case <-t.Context().Done():
		}
	}()
	f, err := Open(path, Auto, stats.New(nil))
	must(t, err)
	must(t, f.Close())
}

func TestDiskOfUnknownSizeKeepsTheWantedLimit(t *testing.T) {
	if got := limitOn(1<<20, 0, 0); got != 1<<20 {
		t.Errorf("the limit is %d", got)
	}
}

func failCalls(root, call string, err error) (stop func()) {
	return diskfault.Inject(root, func(name string) error {
		if name == call {
			return err
		}
		return nil
	})
}

func TestDraftsDoWithoutFallocate(t *testing.T) {
	for _, refusal := range []error{unix.EOPNOTSUPP, unix.ENOSYS} {
		c := cacheIn(t, t.TempDir(), 0)
		defer failCalls(c.Dir(), "allocate", refusal)()
		c.put("k", smallPayload)
		must(t, checkPayload(c.open("k"), payloadOf("k", smallPayload)))
	}
}

func TestFailedCommitLeavesTheFormerEntry(t *testing.T) {
	for _, call := range []string{"write", "sync", "truncate", "open", "fstat", "flock", "rename"} {
		t.Run(call, func(t *testing.T) {
			c := cacheIn(t, t.TempDir(), 0)
			c.put("k", smallPayload)
			d, err := c.Create(t.Context(), "test", "k", 0)
			must(t, err)
			stop := failCalls(c.Dir(), call, unix.EIO)
			_, err = d.Commit(t.Context(), 0)
			stop()
			wantErr(t, err, unix.EIO, c.Dir())
			must(t, checkPayload(c.open("k"), payloadOf("k", smallPayload)))
			if n, err := c.folderBytes(); err != nil || n > ledgerCost+entryCost {
				t.Errorf("%d bytes are left: %v", n, err)
			}
		})
	}
}
