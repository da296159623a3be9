package tiered_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

const (
	hangAfter = 30 * time.Second
	// A consumer's host runs up to kernelSlots kernels ahead of its stream. Each reads a window of a tensor.
	kernelSlots, kernelWindow = 8, 8 << 10
)

// watch ends the process with every goroutine's stack, unless it is stopped in time.
func (w *world) watch(what string, patience time.Duration) *time.Timer {
	return time.AfterFunc(patience, func() {
		debug.SetTraceback("all")
		panic(fmt.Sprintf("%s hangs in %v; replay with -run TestModel -seed %d -consumers %d -soak %v", what, w.config, w.seed, *consumers, *soak))
	})
}

// actor is one consumer of TestModel.
type actor struct {
	*world
	*rand.Rand
	id       int
	shelf    []*fixture
	front    *front
	dev      vram.Device
	stream   vram.StreamID
	consumer *tiered.Consumer
	current  int // the fixture that it works on
	place    int // in a pass
	held     []holding
	output   *buffer
	firmSeen int64    // the firm schedules and tables that had ended when its step began
	kernels  []kernel // queued since the last check
}

type holding struct {
	*tiered.Lease
	from *loaded
}

type kernel struct {
	tensor string
	want   []byte
}

func (w *world) newActor(t *testing.T, id int, shelf []*fixture) *actor {
	f := w.fronts[id%len(w.fronts)]
	dev := f.Device()
	stream, err := dev.NewStream()
	noError(t, err)
	t.Cleanup(func() { noError(t, dev.DestroyStream(stream)) })
	return &actor{
		world: w, Rand: rand.New(rand.NewPCG(w.seed, uint64(id+2))), id: id, shelf: shelf, current: id % len(shelf),
		front: f, dev: dev, stream: stream, consumer: f.Consumer(stream), output: newBuffer(t, dev, kernelSlots*kernelWindow),
	}
}

// run takes random steps. In the last round, whoever takes the last one closes a store under the others, who go on a little.
func (a *actor) run(ctx context.Context, last bool) (err error) {
	for n := 0; a.steps.Load() > -3*int64(*consumers) && err == nil && ctx.Err() == nil; n++ {
		op := a.choose()
		if a.steps.Add(-1) == 0 && last {
			op = operation{name: "close the store", do: (*actor).closeStore}
		}
		what := fmt.Sprintf("consumer %d, step %d (%s)", a.id, n, op.name)
		watchdog := a.watch(what, hangAfter)
		if err = errors.Join(a.step(ctx, op), a.server.Audit()); err != nil {
			err = fmt.Errorf("%s: %w", what, err)
		}
		watchdog.Stop()
	}
	return errors.Join(err, a.release(0), a.checkKernels())
}

func (a *actor) step(ctx context.Context, op operation) error {
	if a.IntN(8) == 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, time.Duration(a.Int64N(20<<a.IntN(9)))*time.Microsecond, errImpatient)
		defer cancel()
	}
	if a.IntN(12) == 0 {
		a.current = a.IntN(len(a.shelf))
	}
	a.firmSeen = a.firmEnded.Load()
	m := a.front.models[a.current].Load()
	if m == nil {
		return a.load(ctx)
	}
	return op.do(a, ctx, m)
}

// allow returns nil for an error that is one of the kinds, or that any call may give at this point.
func (a *actor) allow(ctx context.Context, m *loaded, err error, kinds ...error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		kinds = append(kinds, context.Cause(ctx))
	}
	if a.closing.Load() || m != nil && m.unloading.Load() > 0 {
		kinds = append(kinds, tiered.ErrClosed)
	}
	if a.firmBegun.Load() > a.firmSeen {
		kinds = append(kinds, tiered.ErrBusy)
	}
	if a.closing.Load() && a.connected {
		kinds = append(kinds, tiered.ErrDisconnected)
	}
	if tooLarge, ok := errors.AsType[*tiered.TooLargeError](err); ok && !strings.Contains(err.Error(), "schedule") && !strings.Contains(err.Error(), "expert table") &&
		(tooLarge.Needed <= tooLarge.Budget || tooLarge.Budget == a.roomyBudget()) {
		return fmt.Errorf("refused what fits: %w", err)
	}
	unpinned := errors.Is(err, vram.ErrOutOfMemory) && strings.Contains(err.Error(), "could not be pinned") // by an earlier fault
	if a.faulty && (unpinned || strings.Contains(err.Error(), errInjected.Error())) {                       // only its text crosses a socket
		a.refused(errInjected)
		return nil
	}
	if i := slices.IndexFunc(kinds, func(kind error) bool { return errors.Is(err, kind) }); i >= 0 {
		a.refused(kinds[i])
		return nil
	}
	return err
}

// pick mostly follows a pass, so that the store has an order to learn.
func (a *actor) pick(m *loaded) []string {
	if a.IntN(3) > 0 {
		a.place++
		return []string{m.groups[a.place%len(m.groups)].Name}
	}
	names := make([]string, 1+a.IntN(3))
	for i := range names {
		names[i] = m.groups[a.IntN(len(m.groups))].Name
	}
	return names
}

// use reads a new lease, and an old one, and then mostly lets go with kernels still queued.
func (a *actor) use(ctx context.Context, h holding) error {
	a.acquires.Add(1)
	h.from.leases.Add(1)
	a.front.leases.Add(1)
	a.held = append(a.held, h)
	return errors.Join(a.read(ctx, h), a.read(ctx, a.held[0]), a.release(max(a.IntN(8)-5, 0)))
}

func (a *actor) read(ctx context.Context, h holding) error {
	tensor, want, err := a.pickTensor(h.from, slices.Collect(h.Tensors()))
	if err != nil {
		return err
	}
	if a.IntN(8) == 0 {
		return a.allow(ctx, nil, verifyTensor(ctx, h.Lease, tensor, want))
	}
	return a.launch(tensor, want, h.String())
}

// pickTensor returns one that is not empty, and its bytes in the files.
func (a *actor) pickTensor(m *loaded, tensors []tiered.Tensor) (tensor tiered.Tensor, want []byte, _ error) {
	if tensors = slices.DeleteFunc(tensors, func(t tiered.Tensor) bool { return t.Bytes == 0 }); len(tensors) == 0 {
		return tensor, nil, fmt.Errorf("%w: a group has no tensors", errWrongBytes)
	}
	tensor = tensors[a.IntN(len(tensors))]
	if want = m.data[tensor.Name]; tensor.Bytes < int64(len(want)) { // one of several fused experts
		expert, err := strconv.ParseInt(tensor.Group[strings.LastIndex(tensor.Group, ".")+1:], 10, 64)
		return tensor, want[expert*tensor.Bytes:][:tensor.Bytes], err
	}
	return tensor, want, nil
}

// launch queues a kernel, often a slow one, that reads a window of the tensor.
func (a *actor) launch(tensor tiered.Tensor, want []byte, holder string) error {
	if len(a.kernels) == kernelSlots {
		if err := a.checkKernels(); err != nil {
			return err
		}
	}
	size := min(tensor.Bytes, kernelWindow)
	off := a.Int64N(tensor.Bytes-size+1) &^ (vram.Alignment - 1)
	var slow time.Duration
	if a.IntN(4) == 0 {
		slow = time.Duration(a.IntN(4000)) * time.Microsecond
	}
	slot := a.output.ptr + vram.Ptr(len(a.kernels)*kernelWindow)
	a.kernels = append(a.kernels, kernel{fmt.Sprintf("%s from %d on, in %s,", tensor.Name, off, holder), want[off:][:size]})
	return a.dev.Compute(a.stream, slow, slot, tensor.Ptr+vram.Ptr(off), size)
}

// checkKernels compares what the queued kernels have read with the files.
func (a *actor) checkKernels() error {
	err := errors.Join(a.dev.Download(a.stream, a.output.host, a.output.ptr), a.dev.Sync(a.stream))
	for i, k := range a.kernels {
		if err == nil {
			err = compare(k.tensor, a.output.host[i*kernelWindow:][:len(k.want)], k.want)
		}
	}
	a.kernels = a.kernels[:0]
	return err
}

// release releases all but the newest few leases.
func (a *actor) release(keep int) (err error) {
	for ; len(a.held) > keep; a.held = a.held[1:] {
		a.held[0].from.leases.Add(-1)
		a.front.leases.Add(-1)
		err = errors.Join(err, a.held[0].Release())
	}
	return err
}

func (a *actor) holds(m *loaded) bool {
	return slices.ContainsFunc(a.held, func(h holding) bool { return h.from == m })
}
