package cuda_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/cuda"
	"github.com/tierstore/tierstore/internal/cuda/cudatest"
	"github.com/tierstore/tierstore/internal/health"
	"github.com/tierstore/tierstore/stats"
)

const (
	invalidValue     = 1
	invalidContext   = 201
	invalidHandle    = 400
	illegalAddress   = 700
	contextDestroyed = 709
	unknown          = 999
)

type calls = []cudatest.Call

var (
	push, exchange, pop = cudatest.Push, cudatest.Exchange, cudatest.Pop
	within              = cudatest.Within
	create              = cudatest.OK("cuMemCreate")
)

func open(t *testing.T, s *cudatest.Script, device int) *cuda.Context {
	t.Helper()
	s.Expect(device, cudatest.Retain)
	c, err := s.Driver.Open(device)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

// outcome is all that one call leaves behind.
type outcome struct {
	code                   int // of its error
	made, restored         bool
	health                 stats.Health
	failed, enter, restore uint64
}

func TestEachStepOfACallFails(t *testing.T) {
	type test struct {
		script calls
		want   outcome
	}
	tests := map[string]test{
		"none": {within(create), outcome{0, true, true, stats.Healthy, 0, 0, 0}},

		"push":                      {calls{push.Fails(invalidValue)}, outcome{invalidValue, false, true, stats.Degraded, 1, 1, 0}},
		"push, out of memory":       {calls{push.Fails(cuda.OutOfMemory)}, outcome{cuda.OutOfMemory, false, true, stats.Healthy, 1, 1, 0}},
		"push, invalid context":     {calls{push.Fails(invalidContext)}, outcome{invalidContext, false, true, stats.Lost, 1, 1, 0}},
		"push, destroyed context":   {calls{push.Fails(contextDestroyed)}, outcome{contextDestroyed, false, true, stats.Lost, 1, 1, 0}},
		"relaxing the capture mode": {calls{push, exchange.Fails(invalidValue), pop}, outcome{invalidValue, false, true, stats.Degraded, 1, 1, 0}},

		"pop": {calls{push, exchange, create, exchange, pop.Fails(invalidContext)}, outcome{0, true, false, stats.Degraded, 1, 0, 1}},
		"pop, sticky": {
			calls{push, exchange, create, exchange, pop.Fails(illegalAddress)},
			outcome{illegalAddress, true, false, stats.Lost, 1, 0, 1},
		},
		"restoring the capture mode": {
			calls{push, exchange, create, exchange.Fails(invalidValue), pop},
			outcome{0, true, false, stats.Degraded, 1, 0, 1},
		},
		"the work and then pop": {
			calls{push, exchange, create.Fails(cuda.OutOfMemory), exchange, pop.Fails(invalidContext)},
			outcome{cuda.OutOfMemory, false, false, stats.Degraded, 1, 0, 1},
		},
	}
	for state, codes := range map[stats.Health][]int{
		stats.Healthy:  {invalidValue, cuda.OutOfMemory, invalidContext, invalidHandle, contextDestroyed, cuda.CaptureUnsupported},
		stats.Degraded: {unknown},
		stats.Lost:     {4, 214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911},
	} {
		for _, code := range codes {
			tests[fmt.Sprint("the work, with ", code)] = test{within(create.Fails(code)), outcome{code, false, true, state, 1, 0, 0}}
		}
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := cudatest.New(t)
			c := open(t, s, 1)
			s.Expect(1, test.script...)
			var handle uintptr
			var err error
			restored := s.Restores(func() { handle, err = c.Create(1) })

			r := c.Health.Report()
			got := outcome{0, handle != 0, restored, r.Health, r.FailedCalls, r.EnterFailures, r.RestoreFailures}
			if failure, ok := errors.AsType[*cuda.Error](err); ok {
				got.code = failure.Code
			}
			if got != test.want || errors.Is(err, health.ErrLost) != (r.Health == stats.Lost) {
				t.Errorf("got %+v with the error %v, want %+v", got, err, test.want)
			}
		})
	}
}

func TestTheFirstCauseIsKept(t *testing.T) {
	t.Parallel()
	s := cudatest.New(t)
	c := open(t, s, 0)
	const first = "entering the device's context: cuCtxPushCurrent_v2: scripted failure (code 1)"
	const lost = "cuda:0: device lost: " + first + ", and later cuMemCreate: scripted failure (code 700); restart"
	for i, step := range []struct {
		script calls
		cause  string
	}{
		{calls{push.Fails(invalidValue)}, "cuda:0: " + first},
		{within(create), "cuda:0: " + first},
		{calls{push.Fails(unknown)}, "cuda:0: " + first},
		{within(create.Fails(illegalAddress)), lost},
		{calls{push.Fails(contextDestroyed)}, lost},
	} {
		s.Expect(0, step.script...)
		_, err := c.Create(1)
		if cause := c.Health.Report().Cause; !strings.HasPrefix(fmt.Sprint(cause), step.cause) {
			t.Errorf("step %d gave %v, and left the cause %v; want %s", i, err, cause, step.cause)
		}
	}
}

func TestALossReachesEveryContextOfOneDevice(t *testing.T) {
	t.Parallel()
	s := cudatest.New(t)
	store, decoder, other := open(t, s, 0), open(t, s, 0), open(t, s, 1)
	s.Expect(0, within(cudatest.OK("cuLaunchKernel").Fails(illegalAddress))...)
	cause := decoder.Launch(0, 0, 1, 1)
	if !errors.Is(cause, health.ErrLost) {
		t.Fatalf("the launch gave %v", cause)
	}

	if _, err := store.Await(0, time.Second); !errors.Is(err, cause) {
		t.Errorf("waiting gave %v", err)
	}
	if _, err := s.Driver.Open(0); !errors.Is(err, cause) {
		t.Errorf("opening it again gave %v", err)
	}
	s.Expect(0, within(cudatest.OK("cuMemRelease").Fails(illegalAddress))...)
	s.Expect(0, cudatest.Release.Fails(illegalAddress))
	if err := errors.Join(store.Destroy(1), store.Close()); err != nil {
		t.Errorf("freeing gave %v", err)
	}
	s.Expect(0, within(cudatest.OK("cuMemHostUnregister").Fails(illegalAddress))...)
	if err := decoder.Unpin(nil); !errors.Is(err, cause) {
		t.Errorf("memory that stays pinned gave %v", err)
	}

	s.Expect(1, within(create)...)
	if _, err := other.Create(1); err != nil || other.Health.Report() != (stats.HealthReport{Health: stats.Healthy}) {
		t.Errorf("the other device gave %v, and reports %+v", err, other.Health.Report())
	}
}

func TestAMappingThatCannotBeOpenedIsUndone(t *testing.T) {
	t.Parallel()
	s := cudatest.New(t)
	c := open(t, s, 0)
	s.Expect(0, within(cudatest.OK("cuMemMap"), cudatest.OK("cuMemSetAccess").Fails(cuda.OutOfMemory), cudatest.OK("cuMemUnmap"))...)
	if failure, ok := errors.AsType[*cuda.Error](c.Map(1, 1, 1)); !ok || failure.Call != "cuMemSetAccess" {
		t.Errorf("got %v", failure)
	}
}

func TestACallThatSucceedsAllocatesNothing(t *testing.T) {
	s := cudatest.New(t)
	c := open(t, s, 0)
	const runs = 20
	for range runs + 1 {
		s.Expect(0, within(cudatest.OK("cuEventQuery"))...)
	}
	if n := testing.AllocsPerRun(runs, func() { _, _ = c.Await(1, 0) }); n != 0 {
		t.Errorf("%v allocations a call", n)
	}
}
