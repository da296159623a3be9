package kernel

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/tierstore/tierstore/internal/nvrtc"
)

func TestEveryInputIsInTheKey(t *testing.T) {
	r := newRig(t, t.TempDir(), fakeCompiler{})
	p := program("ab")
	r.use(p)
	changes := []func(){
		func() { p.Name = "a" },
		func() { p.Source += " " },
		func() { p.FastMath = true },
		func() { p.MaxRegisters = 32 },
		func() { p.IncludePaths = []string{"x"} },
		func() { p.Flags = []string{"-DA -DB"} },
		func() { p.Flags = []string{"-DA", "-DB"} },
		func() { r.tools.arch++ },
		func() { r.tools.compiler = fakeCompiler{version: "next"} },
	}
	for _, change := range changes {
		change()
		r.use(p, p)
	}
	r.counted(counts{hits: uint64(len(changes)), misses: uint64(len(changes) + 1)})
}

// stalled returns a compiler that compiles "slow" only once it is told the outcome.
func stalled() (compiler, chan<- error) {
	outcome := make(chan error)
	return fakeCompiler{before: func(p nvrtc.Program) error {
		if p.Name == "slow" {
			return <-outcome
		}
		return nil
	}}, outcome
}

func TestRequestsShareOneCompilation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slow, finish := stalled()
		r := newRig(t, t.TempDir(), slow)
		var callers sync.WaitGroup
		ctx, giveUp := context.WithCancel(t.Context())
		callers.Go(func() {
			_, err := r.cache.compiled(ctx, r.tools, program("slow"))
			is(t, err, context.Canceled)
		})
		synctest.Wait()
		giveUp()
		callers.Wait()

		for range 8 {
			callers.Go(func() { r.use(program("slow")) })
		}
		synctest.Wait()
		r.use(program("other"), program("other"))
		r.counted(counts{hits: 1, misses: 2})

		finish <- nil
		callers.Wait()
		r.counted(counts{hits: 9, misses: 2})
		equal(t, "loads", r.device.loads, 2)
	})
}

func TestAFailureReachesAllWaitersAndIsNotKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slow, finish := stalled()
		r := newRig(t, t.TempDir(), slow)
		failure := errors.New("no")
		var callers sync.WaitGroup
		for range 3 {
			callers.Go(func() {
				_, err := r.get(program("slow"))
				is(t, err, failure)
			})
		}
		synctest.Wait()
		finish <- failure
		callers.Wait()

		r.tools.compiler = fakeCompiler{}
		r.use(program("slow"))
		r.counted(counts{misses: 2})
	})
}

func TestCloseWaitsForACompilation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slow, finish := stalled()
		dir := t.TempDir()
		r := newRig(t, dir, slow)
		ctx, giveUp := context.WithCancel(t.Context())
		go func() { _, _ = r.cache.compiled(ctx, r.tools, program("slow")) }()
		synctest.Wait()
		giveUp()
		synctest.Wait()

		closed := make(chan error, 1)
		go func() { closed <- r.cache.close() }()
		synctest.Wait()
		equal(t, "closes before the compilation ended", len(closed), 0)
		finish <- nil
		must(t, <-closed)
		equal(t, "artifacts", len(artifacts(t, dir)), 1)
		_, err := r.get(program("slow"))
		is(t, err, errClosed)
	})
}

func TestTheMostUsedStay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, t.TempDir(), fakeCompiler{})
		r.cache.softCap = 3 * codeSize // one module, and another's code
		hot, warm, cold := program("hot"), program("warm"), program("cold")
		r.use(hot, hot, hot, hot, warm, warm, cold)
		r.counted(counts{hits: 4, misses: 3, evictions: 1})
		s := r.counters.Snapshot()
		equal(t, "entries", s.KernelCacheEntries, 2)
		equal(t, "bytes", s.KernelCacheBytes, 3*codeSize)

		loads := r.device.loads
		r.use(hot)
		equal(t, "loads for the hottest", r.device.loads, loads)
		r.use(warm, cold)
		r.counted(counts{hits: 6, persistentHits: 1, misses: 3, evictions: 2})
	})
}

func TestAModuleInUseIsNeverUnloaded(t *testing.T) {
	r := newRig(t, t.TempDir(), fakeCompiler{})
	r.cache.softCap = 0
	first, second := r.hold(program("held")), r.hold(program("held"))
	must(t, first.release())
	must(t, first.release())
	r.use(program("other"))
	if err := r.cache.close(); err == nil || !strings.Contains(err.Error(), "1 kernel(s) are still in use") {
		t.Errorf("close gave %v", err)
	}
	equal(t, "bytes loaded", len(r.device.image(second.function)), codeSize)
	must(t, second.release())
	equal(t, "bytes loaded after the release", len(r.device.image(second.function)), 0)
}

func TestTheLedgerRefuses(t *testing.T) {
	r := newRig(t, t.TempDir(), fakeCompiler{})
	r.counters.KernelCache.Bytes.SetBudget(3 * codeSize)
	r.use(program("a"))
	_, err := r.get(program("b"))
	if err == nil || !strings.Contains(err.Error(), "kernel cache over budget") {
		t.Errorf("got %v, want a refusal by the budget", err)
	}
}

func TestChurn(t *testing.T) {
	r := newRig(t, t.TempDir(), fakeCompiler{})
	r.cache.softCap = 3 * codeSize
	var callers sync.WaitGroup
	for caller := range 8 {
		callers.Go(func() {
			for i := range 40 {
				p := program(fmt.Sprint("k", (caller+i*i)%5))
				h := r.hold(p)
				equal(t, "the code held", string(r.device.image(h.function)), p.Source)
				must(t, h.release())
			}
		})
	}
	callers.Wait()
	s := r.counters.Snapshot()
	equal(t, "compilations", s.KernelCacheMisses, 5)
	equal(t, "requests", s.KernelCacheHits+s.KernelCachePersistentHits+s.KernelCacheMisses, 8*40)
}
