package nvme

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

const childDir = "TIERSTORE_TEST_CHILD_DIR"

// child runs the calling test again in another process, where childDir is set,
// and waits for it to say that it is ready. Its input stays open until the test ends.
func child(t *testing.T, dir string) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env, cmd.Stderr = append(os.Environ(), childDir+"="+dir), os.Stderr
	_, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	must(t, errors.Join(inErr, outErr, cmd.Start()))
	lines := bufio.NewReader(out)
	if line, _ := lines.ReadString('\n'); line != "ready\n" {
		rest, _ := io.ReadAll(lines)
		t.Fatalf("the child said %s%s", line, rest)
	}
	go func() { _, _ = io.Copy(os.Stderr, lines) }()
	return cmd
}

func TestKilledWriterLeavesNothingInTheWay(t *testing.T) {
	const size, limit = 1 << 20, 3 << 19
	if dir := os.Getenv(childDir); dir != "" {
		c := cacheIn(t, dir, limit)
		c.open("k")
		unlock, err := c.Lock(t.Context(), "test", "k")
		must(t, err)
		defer unlock()
		d, err := c.Create(t.Context(), "test", "k", size)
		must(t, err)
		defer d.Close()
		fmt.Println("ready")
		for t.Context().Err() == nil {
			_, err = d.WriteAt(make([]byte, size/2), 0)
			must(t, err)
		}
	}
	c := cacheIn(t, t.TempDir(), limit)
	c.put("k", smallPayload)
	writer := child(t, c.Dir())
	if pruned, err := c.Prune(t.Context(), 0); err != nil || pruned != (Pruned{}) {
		t.Errorf("pruned %+v from under a live process: %v", pruned, err)
	}
	_, err := c.tryPut("second", make([]byte, size))
	wantErr(t, err, ErrCacheFull, "in use")

	must(t, writer.Process.Kill())
	if err := writer.Wait(); writer.ProcessState.Exited() {
		t.Fatalf("the writer ended by itself: %v", err)
	}
	unlock, err := c.Lock(t.Context(), "test", "k")
	must(t, err)
	unlock()
	c.put("second", size)
	c.wantKeys("k", "second")
	must(t, checkPayload(c.open("k"), payloadOf("k", smallPayload)))
}

func TestTwoProcessesShareAFolder(t *testing.T) {
	const size, limit = 100_000, 1 << 20 // 9 entries of 12, of which 4 goroutines hold at most 8
	churn := func(c testCache, stride int) error {
		for i := range 40 {
			key := fmt.Sprint(i * stride % 12)
			data := payloadOf(key, size)
			e, err := c.Open(t.Context(), "test", key)
			if err == nil && i%3 == 0 {
				err = errors.Join(ErrNoEntry, e.Close()) // write over it, perhaps beside another writer
			}
			if errors.Is(err, ErrNoEntry) {
				e, err = c.tryPut(key, data)
			}
			if err != nil {
				return err
			}
			total, err := c.folderBytes()
			if err = errors.Join(err, checkPayload(e, data), e.Close()); err != nil || total > limit {
				return fmt.Errorf("with %d bytes in the folder: %w", total, err)
			}
		}
		return nil
	}
	var workers errgroup.Group
	dir := os.Getenv(childDir)
	if dir == "" {
		dir = t.TempDir()
		workers.Go(child(t, dir).Wait)
	} else {
		fmt.Println("ready")
	}
	c := cacheIn(t, dir, limit)
	workers.Go(func() error { return churn(c, 1) })
	workers.Go(func() error { return churn(c, 5) })
	must(t, workers.Wait())
}

func TestDiskThatRefusesADraftLosesNothing(t *testing.T) {
	if dir := os.Getenv(childDir); dir != "" {
		fmt.Println("ready")
		must(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 1 << 20, Max: 1 << 20}))
		_, err := cacheIn(t, dir, 0).tryPut("k", make([]byte, 2<<20))
		wantErr(t, err, ErrCacheFull, "free some of the disk")
		return
	}
	c := cacheIn(t, t.TempDir(), 0)
	c.put("k", smallPayload)
	must(t, child(t, c.Dir()).Wait())
	must(t, checkPayload(c.open("k"), payloadOf("k", smallPayload)))
	if n, err := c.folderBytes(); err != nil || n > ledgerCost+entryCost {
		t.Errorf("%d bytes are left: %v", n, err)
	}
}

func TestReadOnlyFolderStillServes(t *testing.T) {
	c := cacheIn(t, t.TempDir(), 0)
	path := c.put("k", smallPayload)
	must(t, errors.Join(os.Chmod(filepath.Dir(c.Dir()), 0o755), os.Chmod(path, 0o444), os.Chmod(c.Dir(), 0o555)))
	defer func() { must(t, os.Chmod(c.Dir(), 0o755)) }()
	if os.Geteuid() == 0 {
		// Root may write anywhere, so this thread opens files as nobody.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		must(t, unix.Setfsuid(65534))
		defer func() { must(t, unix.Setfsuid(0)) }()
	}
	must(t, checkPayload(c.open("k"), payloadOf("k", smallPayload)))
	_, err := c.Create(t.Context(), "test", "k", 1)
	wantErr(t, err, ErrCacheUnwritable, "make it writable")
	_, err = c.Prune(t.Context(), 0)
	wantErr(t, err, ErrCacheUnwritable, c.Dir())
	c.wantKeys("k")
}
