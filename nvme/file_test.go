package nvme

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/stats"
)

func TestOpenRefusals(t *testing.T) {
	dir := t.TempDir()
	fifo := filepath.Join(dir, "fifo")
	must(t, unix.Mkfifo(fifo, 0o600))
	file, _ := writeRandom(t, 1)
	for _, c := range []struct {
		sys  kernel
		path string
		mode Mode
		want string
	}{
		{linux{}, dir, Auto, "not a regular file"},
		{linux{}, fifo, Auto, "not a regular file"},
		{linux{}, filepath.Join(dir, "absent"), Auto, "no such file"},
		{linux{}, file, Buffered + 1, "unknown read mode"},
		{&fakeKernel{script: failing(unix.EIO, "fstat")}, file, Auto, "input/output error"},
	} {
		_, err := open(c.sys, c.path, c.mode, stats.New(nil))
		if err == nil || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), c.path) {
			t.Errorf("%s: got %v, want %q", c.path, err, c.want)
		}
	}
}

func TestEmptyFile(t *testing.T) {
	f := newFixture(t, linux{}, Auto, 0)
	f.check(t, f.whole())
}

func TestReadAt(t *testing.T) {
	f := newFixture(t, &fakeKernel{maxRead: 7}, Auto, 100)
	p := make([]byte, 60)
	if n, err := f.ReadAt(p, 40); n != 60 || err != nil || !bytes.Equal(p, f.data[40:]) {
		t.Errorf("up to the end: %d, %v", n, err)
	}
	if n, err := f.ReadAt(p, 50); n != 50 || !errors.Is(err, io.EOF) {
		t.Errorf("past the end: %d, %v", n, err)
	}
	if _, err := f.ReadAt(p, -1); err == nil {
		t.Error("read at a negative offset")
	}
	f.wantDelivered(t, delivered{})
}

func TestVersionFollowsTheTarget(t *testing.T) {
	version := func(path string) string {
		f, err := Open(path, Auto, stats.New(nil))
		must(t, err)
		defer f.Close()
		return f.Version()
	}
	path, _ := writeRandom(t, 10)
	must(t, os.Symlink(path, path+".link"))
	before := version(path)
	if got := version(path + ".link"); got != before {
		t.Errorf("the link has version %s, its target %s", got, before)
	}
	overwriteKeepingMtime(t, path)
	if version(path) == before {
		t.Error("an overwrite kept the version")
	}
}

// overwriteKeepingMtime repeats until a coarse clock gives the file a new ctime.
func overwriteKeepingMtime(t *testing.T, path string) {
	var before, after unix.Stat_t
	must(t, unix.Stat(path, &before))
	for after = before; after.Ctim == before.Ctim; must(t, unix.Stat(path, &after)) {
		must(t, os.WriteFile(path, make([]byte, before.Size), 0o600))
		must(t, os.Chtimes(path, time.Time{}, time.Unix(before.Mtim.Unix())))
	}
}

func TestChangedFileIsAnError(t *testing.T) {
	for name, change := range map[string]func(*testing.T, fixture){
		"emptied":        func(t *testing.T, f fixture) { must(t, os.Truncate(f.Name(), 0)) },
		"a byte shorter": func(t *testing.T, f fixture) { must(t, os.Truncate(f.Name(), mib-1)) },
		"longer":         func(t *testing.T, f fixture) { must(t, os.Truncate(f.Name(), mib+1)) },
		"new mtime":      func(t *testing.T, f fixture) { must(t, os.Chtimes(f.Name(), time.Time{}, time.Unix(1, 0))) },
		"mtime restored": func(t *testing.T, f fixture) { overwriteKeepingMtime(t, f.Name()) },
		"linked, then overwritten": func(t *testing.T, f fixture) {
			must(t, os.Link(f.Name(), f.Name()+".2"))
			f.check(t, f.whole())
			overwriteKeepingMtime(t, f.Name())
		},
	} {
		// The fake that calls all cached leads the copy into a real SIGBUS.
		for path, sys := range map[string]kernel{"real": linux{}, "mapped": &fakeKernel{cachedShare: 1}, "direct": &fakeKernel{}} {
			t.Run(name+"/"+path, func(t *testing.T) {
				f := newFixture(t, sys, Auto, mib)
				f.check(t, f.whole())
				fallbacks := f.counters.DirectFallbacks.Load()
				change(t, f)
				for range 2 {
					if err := f.Read(f.whole()); !errors.Is(err, ErrChanged) || !strings.Contains(err.Error(), f.Name()) {
						t.Errorf("got %v", err)
					}
				}
				if f.counters.DirectFallbacks.Load() != fallbacks {
					t.Error("blamed direct I/O")
				}
			})
		}
	}
}

func TestReplacedFileServesItsOriginalBytes(t *testing.T) {
	noProc := func(call string, nth int) error {
		if call == "openDirect" && nth == 1 {
			return unix.ENOENT
		}
		return nil
	}
	for name, c := range map[string]struct {
		k    *fakeKernel
		want delivered
	}{
		"mapped":        {&fakeKernel{cachedShare: 1}, delivered{mapped: mib}},
		"direct":        {&fakeKernel{}, delivered{direct: mib}},
		"without /proc": {&fakeKernel{script: noProc}, delivered{buffered: mib, fallbacks: 1}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, c.k, Auto, mib)
			must(t, os.WriteFile(f.Name()+".new", make([]byte, mib), 0o600))
			must(t, os.Rename(f.Name()+".new", f.Name()))
			f.check(t, f.whole())
			f.wantDelivered(t, c.want)
		})
	}
}

func TestCloseBesideReads(t *testing.T) {
	f := newFixture(t, linux{}, Auto, mib)
	var started, done sync.WaitGroup
	for range 8 {
		started.Add(1)
		done.Go(func() {
			s := f.whole()
			err := f.Read(s)
			started.Done()
			for err == nil && bytes.Equal(s.Dst, f.data) {
				err = f.Read(s)
			}
			if !errors.Is(err, os.ErrClosed) {
				t.Errorf("wrong bytes, or the error %v", err)
			}
		})
	}
	started.Wait()
	must(t, f.Close())
	done.Wait()
	if _, err := f.ReadAt(make([]byte, 1), 0); !errors.Is(err, os.ErrClosed) {
		t.Errorf("ReadAt after Close: %v", err)
	}
}
