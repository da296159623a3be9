package remote

import (
	"bufio"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/origin/origintest"
	"github.com/tierstore/tierstore/nvme"
)

func TestPassingFaultsGiveExactBytes(t *testing.T) {
	r := newRig(t, 3, 3*mib)
	r.impatient()
	for seed, use := range []func() error{r.read, r.pull} {
		r.opts.Cache.Dir = t.TempDir()
		r.api.Set(origintest.Weather{Fault: origintest.Random(uint64(seed), 0.2, origintest.Throttle, origintest.ServerError, origintest.Reset, origintest.Short)})
		r.files.Set(origintest.Weather{Fault: origintest.Random(uint64(seed), 0.4, origintest.Faults...)})
		must(t, use())
		must(t, r.read())
	}
	if r.opts.Counters.Snapshot().OriginRetries == 0 {
		t.Error("no retry was counted")
	}
}

func TestLastingFaultsGiveAClearError(t *testing.T) {
	for fault, words := range map[origintest.Fault]string{
		origintest.Throttle: "429", origintest.ServerError: "503", origintest.Silence: "nothing came",
		origintest.IgnoreRange: "ignores requests for a range", origintest.WrongRange: "other bytes",
		origintest.Short: "broke off", origintest.Reset: "tries", origintest.Stall: "nothing came",
	} {
		t.Run(string(fault), func(t *testing.T) {
			r := newRig(t, 1, firstPiece)
			must(t, r.open().Files[0].Close()) // which leaves the header cached
			if r.impatient(); words == "nothing came" {
				t.Setenv(origin.TimeoutVariable, "80ms")
			}
			f := r.open().Files[0]
			r.files.Set(origintest.Weather{Fault: origintest.Random(0, 1, fault)})
			before := r.opts.Counters.Snapshot().OriginErrors
			wantError(t, readAll(t, f, r.data), ErrOrigin, words)
			if got := r.opts.Counters.Snapshot().OriginErrors - before; got != 1 {
				t.Errorf("counted %d errors", got)
			}
			r.files.Set(origintest.Weather{})
			must(t, readAll(t, f, r.data))
		})
	}
}

func TestAnOutageDoesNotChangeTheChoice(t *testing.T) {
	r := newRig(t, 1, 10)
	r.impatient()
	r.Commit(map[string][]byte{"a.safetensors": r.data, "b.safetensors": r.data})
	r.files.Set(origintest.Weather{Fault: func(req *http.Request) origintest.Fault {
		if path.Base(req.URL.Path) == "a.safetensors" {
			return origintest.ServerError
		}
		return origintest.None
	}})
	_, err := r.tryOpen(origintest.Model)
	wantError(t, err, origin.ErrUnreachable, "a.safetensors")
}

// TestPullSurvivesKill runs itself as the process that is killed.
func TestPullSurvivesKill(t *testing.T) {
	const variable = "TIERSTORE_TEST_PULL_INTO"
	if dir := os.Getenv(variable); dir != "" {
		m, err := Open(t.Context(), origintest.Model, Options{Cache: nvme.CacheOptions{Dir: dir}})
		must(t, err)
		fmt.Println("pulling")
		must(t, m.Pull(t.Context(), func(int64) {}))
		return
	}
	r := newRig(t, 3, 8*mib)
	r.files.Set(origintest.Weather{Rate: 8 * mib})
	for range 3 {
		child := exec.Command(os.Args[0], "-test.run=^TestPullSurvivesKill$")
		child.Env = append(os.Environ(), variable+"="+r.opts.Cache.Dir)
		out, err := child.StdoutPipe()
		must(t, err)
		must(t, child.Start())
		if line, _ := bufio.NewReader(out).ReadString('\n'); line != "pulling\n" {
			t.Errorf("the pull did not start: %q", line)
		}
		time.Sleep(rand.N(300 * time.Millisecond))
		_ = child.Process.Kill() // it may have finished
		_ = child.Wait()
	}
	r.files.Set(origintest.Weather{})
	folder, before := r.folder(), r.opts.Counters.Snapshot()
	must(t, r.pull())
	must(t, r.read())
	const overhead = mib // of all the entries
	if got := int64(r.opts.Counters.Snapshot().Sub(before).OriginBytes); got > int64(len(r.data))-(folder.Bytes-folder.DraftBytes)+overhead {
		t.Errorf("fetched %d bytes into a folder that had %d", got, folder.Bytes-folder.DraftBytes)
	}
}
