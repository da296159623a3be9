package tiered_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/diskfault"
	"github.com/tierstore/tierstore/tiered"
)

var (
	// Every job makes these, whatever the kernel and the filesystem.
	readCalls = []string{"open", "fstat", "fstatfs", "mmap", "pread"}
	// Which of these are made depends on both.
	fastReadCalls = []string{"cachestat", "mincore", "populate", "direct"}
	folderCalls   = []string{"statfs", "list", "lstat", "mkdir", "access", "lock", "flock", "read"}
	writeCalls    = []string{"create", "truncate", "allocate", "write", "sync", "rename"}
)

func TestEachDiskCallFailsInTurn(t *testing.T) {
	for _, c := range []struct {
		diskJob
		calls []string
		// sampled is for jobs that mostly repeat the calls of publishing.
		sampled bool
	}{
		{readJob, slices.Concat(readCalls, fastReadCalls), false},
		{packJob, slices.Concat(writeCalls, []string{"open", "fstat", "pread", "lock", "flock"}), true},
		{publishJob, slices.Concat(readCalls, folderCalls, writeCalls, []string{"remove"}), false},
		{pullJob, slices.Concat(writeCalls, []string{"open", "pread", "statfs", "list", "lock"}), true},
		{streamJob, []string{"open", "pread", "sync"}, false},
	} {
		t.Run(c.name, func(t *testing.T) {
			f := c.fixture(t)
			if filepath.IsAbs(f.path) { // a hub is named in the environment
				t.Parallel()
			}
			for _, call := range c.calls {
				for nth := int64(1); ; nth++ {
					if c.sampled {
						nth += nth / 2
					}
					var failed bool
					if !t.Run(fmt.Sprint(call, nth), func(t *testing.T) { failed = surviveDiskFault(t, c.diskJob, f, call, nth) }) {
						break
					}
					if !failed {
						if nth == 1 && !slices.Contains(fastReadCalls, call) {
							t.Errorf("%s was never called", call)
						}
						break
					}
				}
			}
		})
	}
}

// surviveDiskFault does a job while the nth call of a kind fails, and reports
// whether it came to that. One retry must be enough.
func surviveDiskFault(t *testing.T, job diskJob, f *fixture, call string, nth int64) bool {
	cache, cause := t.TempDir(), unix.EIO
	if slices.Contains(writeCalls, call) && nth%2 == 1 {
		cause = unix.ENOSPC
	}
	r, steps := job.begin(t, f, cache)
	var calls atomic.Int64
	for _, root := range []string{cache, f.path} {
		defer diskfault.Inject(root, func(name string) error {
			if name == call && calls.Add(1) == nth {
				return cause
			}
			return nil
		})()
	}
	for _, step := range steps {
		err := step()
		if err == nil {
			continue
		}
		// An entry that cannot be looked at cannot be evicted.
		unevicted := job.opts.CacheSize > 0 && errors.Is(err, tiered.ErrCacheFull) && slices.Contains([]string{"lstat", "flock"}, call)
		if !unevicted {
			wantError(t, err, cause)
		}
		if errors.Is(err, tiered.ErrInvalidCheckpoint) || errors.Is(err, tiered.ErrOrigin) || cause == unix.ENOSPC && !errors.Is(err, tiered.ErrCacheFull) {
			t.Errorf("the wrong kind of error: %v", err)
		}
		if !strings.Contains(err.Error(), cache) && !strings.Contains(err.Error(), f.path) {
			t.Errorf("no file is named: %v", err)
		}
		noError(t, step())
	}
	noError(t, r.store.Close())
	wantNoDrafts(t, cache)
	return calls.Load() >= nth
}

func TestInterruptedDiskCallsAreMadeAgain(t *testing.T) {
	f, cache := publishJob.fixture(t), t.TempDir()
	var calls atomic.Int64
	defer diskfault.Inject(cache, func(name string) error {
		if name != "open" && calls.Add(1)%2 == 1 { // package os repeats an open
			return unix.EINTR
		}
		return nil
	})()
	publishJob.finish(t, f, cache)
}

// againInAChild returns a command that runs the calling test in another process, with a variable set.
func againInAChild(t *testing.T, variable, value string) *exec.Cmd {
	test, _, _ := strings.Cut(t.Name(), "/")
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+test+"$", "-test.v")
	child.Env = append(os.Environ(), variable+"="+value, "TMPDIR="+t.TempDir(), "GORACE=atexit_sleep_ms=0")
	return child
}

func TestKilledWhileWritingTheCacheFolder(t *testing.T) {
	const variable = "TIERSTORE_TEST_KILL_AT"
	jobs := []diskJob{packJob, publishJob, pullJob}
	if order := os.Getenv(variable); order != "" {
		var (
			job               int
			nth               int64
			call, path, cache string
			calls             atomic.Int64
		)
		_, err := fmt.Sscanf(order, "%d %s %d %q %q", &job, &call, &nth, &path, &cache)
		noError(t, err)
		f := evenLayers(t, 3, unit) // the parent's hub has this
		if filepath.IsAbs(path) {
			f = jobs[job].fixture(t)
		}
		f.path = path
		diskfault.Inject(cache, func(name string) error {
			if name == call && calls.Add(1) == nth {
				noError(t, unix.Kill(os.Getpid(), unix.SIGKILL))
				select {}
			}
			return nil
		})
		jobs[job].finish(t, f, cache)
		return
	}
	for i, job := range jobs {
		t.Run(job.name, func(t *testing.T) {
			f := job.fixture(t)
			// A pull's first entry is its listing, so there the kill comes in a later one.
			entry := int64(1)
			if job.name == pullJob.name {
				entry = 3
			}
			for _, at := range []struct {
				call   string
				nth    int64
				litter bool
			}{{"truncate", 2*entry - 1, true}, {"write", 6*entry - 2, true}, {"rename", entry, true}, {"sync", 2 * entry, false}} {
				cache := t.TempDir()
				child := againInAChild(t, variable, fmt.Sprintf("%d %s %d %q %q", i, at.call, at.nth, f.path, cache))
				out, err := child.CombinedOutput()
				if child.ProcessState == nil || child.ProcessState.Sys().(syscall.WaitStatus).Signal() != unix.SIGKILL {
					t.Fatalf("no kill at %+v: %v\n%s", at, err, out)
				}
				if drafts := draftsIn(cache); at.litter && len(drafts) == 0 {
					t.Errorf("the kill at %+v came beside no draft", at)
				}
				job.finish(t, f, cache)
			}
		})
	}
}

// onAFullDisk does each job that writes, on a disk that fill makes full until its result is called.
func onAFullDisk(t *testing.T, disk string, fill func() (free func())) {
	for _, job := range []diskJob{packJob, publishJob, pullJob} {
		t.Run(job.name, func(t *testing.T) {
			f, cache := job.fixture(t), filepath.Join(disk, job.name)
			r, steps := job.begin(t, f, cache)
			var refusals int
			for _, step := range steps {
				free := fill()
				err := step()
				if free(); err != nil {
					wantError(t, err, tiered.ErrCacheFull, cache, "free some of the disk")
					wantNoDrafts(t, cache)
					noError(t, step())
					refusals++
				}
			}
			if refusals == 0 {
				t.Error("the disk was never too full")
			}
			noError(t, errors.Join(r.store.Close(), os.RemoveAll(cache)))
		})
	}
}

func TestDiskThatSaysItIsFull(t *testing.T) {
	// Without fallocate, or on a filesystem that copies on write, it says so only later.
	for _, call := range []string{"allocate", "sync"} {
		t.Run(call, func(t *testing.T) {
			disk := t.TempDir()
			onAFullDisk(t, disk, func() func() {
				return diskfault.Inject(disk, func(name string) error {
					if name == call {
						return unix.ENOSPC
					}
					return nil
				})
			})
		})
	}
}

func TestDiskThatIsFull(t *testing.T) {
	const variable, cannotMount = "TIERSTORE_TEST_MOUNT_AT", "needs to mount a tmpfs in a namespace of its own"
	disk := os.Getenv(variable)
	if disk == "" {
		child := againInAChild(t, variable, t.TempDir())
		child.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNS,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
		}
		switch out, err := child.CombinedOutput(); {
		case child.Process == nil || strings.Contains(string(out), cannotMount):
			t.Skipf("%s: %v\n%s", cannotMount, err, out)
		case err != nil:
			t.Fatalf("%v\n%s", err, out)
		}
		return
	}
	const size = 1 << 20
	if err := unix.Mount("tmpfs", disk, "tmpfs", 0, fmt.Sprint("size=", size)); err != nil {
		t.Skipf("%s: %v", cannotMount, err)
	}
	onAFullDisk(t, disk, func() func() {
		ballast := filepath.Join(disk, "ballast")
		if err := os.WriteFile(ballast, make([]byte, size+1), 0o600); !errors.Is(err, unix.ENOSPC) {
			t.Errorf("filling the disk gave %v", err)
		}
		return func() { _ = os.Remove(ballast) } // or the retry fails
	})
}
