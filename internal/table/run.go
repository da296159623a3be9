package table

import (
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/kernel"
	"github.com/tierstore/tierstore/vram"
)

// crowded is how many choices an expert has on average, from which nearly all will be chosen.
const crowded = 8

// runner is where the calls have got to. A pass is the calls from one Join to the next.
type runner struct {
	graphs       vram.Graphs
	beside       *vram.Stream // of the moves ahead
	fork, joined vram.Event

	open     bool
	stream   vram.StreamID // of the latest call
	last     *vram.Fence   // of a table that yields: the end of its latest pass
	reported int64         // of the pools' choices out of range, less any from before a sleep that are still to be told
	broken   error
}

func (r *runner) start(t *Table) (err error) {
	r.graphs = t.port.Graphs()
	if r.beside, err = vram.NewStream(t.port.Device.Device, t.port.Counters); err != nil {
		return err
	}
	if r.fork, err = t.port.NewEvent(false); err != nil {
		return err
	}
	r.joined, err = t.port.NewEvent(false)
	return err
}

// Waves returns how many calls a layer takes for so many choices.
func (t *Table) Waves(layer, choices int) int {
	if layer < 0 || layer >= len(t.Layers) {
		return 0
	}
	pool := t.Layers[layer].Pool
	return (pool.Experts + pool.Wave(choices) - 1) / pool.Wave(choices)
}

// Fetch queues what gives one wave of a layer's chosen experts their slots. It fills in the call's layer and range.
func (t *Table) Fetch(stream vram.StreamID, layer, wave int, call kernel.Call) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	captured, err := t.admit(stream, layer, wave, call.Count)
	if err != nil || call.Count == 0 {
		return err
	}
	r, l := &t.runner, &t.Layers[layer]
	err = t.kernels.Bring(stream, l.Pool, l.wave(call, wave))

	// A capture must end with no work beside it, so only an eager call has the link work on while its kernels run.
	switch waves := t.Waves(layer, call.Count); {
	case err != nil || captured:
	case wave+1 < waves:
		err = t.ahead(l, l.wave(call, wave+1), l.Pool.Wave(call.Count))
	case layer+1 < len(t.Layers) && call.Count >= crowded*l.Pool.Experts:
		next := &t.Layers[layer+1]
		guess := next.wave(kernel.Call{Count: call.Count}, 0)
		guess.Count = 0
		err = t.ahead(next, guess, max(next.Pool.Experts/4+call.Count/2048, 1)) // about what the link moves meanwhile
	}
	if err != nil && !captured {
		r.broken = err
	}
	return err
}

func (l *Layer) wave(call kernel.Call, wave int) kernel.Call {
	size := l.Pool.Wave(call.Count)
	call.Layer, call.First, call.End = l.index, wave*size, min((wave+1)*size, l.Pool.Experts)
	return call
}

func (t *Table) ahead(l *Layer, call kernel.Call, most int) error {
	r := &t.runner
	fork := func() error { return r.order(r.fork, r.stream, r.beside.ID()) }
	return t.kernels.Ahead(r.stream, r.beside.ID(), fork, l.Pool, call, most)
}

// order holds up later work on one stream until that queued on the first has ended.
func (r *runner) order(event vram.Event, first, then vram.StreamID) error {
	if err := r.graphs.Mark(event, first); err != nil {
		return err
	}
	return r.graphs.Follow(then, event)
}

// admit checks a call, and begins a pass if none is open.
func (t *Table) admit(stream vram.StreamID, layer, wave, choices int) (captured bool, err error) {
	r := &t.runner
	if err := t.usable(); err != nil {
		return false, err
	}
	var outOfRange int64
	for _, p := range t.pools {
		outOfRange += int64(p.Report.OutOfRange.Load())
	}
	switch waves := t.Waves(layer, choices); {
	case t.asleep:
		return false, fmt.Errorf("%w: the expert table is asleep; wake it first", errs.ErrArgument)
	case r.broken != nil:
		return false, fmt.Errorf("the expert table has lost track of its slots; put it to sleep and wake it, or make another: %w", r.broken)
	case waves == 0:
		return false, fmt.Errorf("%w: the expert table has %d layers, numbered from 0, and no layer %d", errs.ErrArgument, len(t.Layers), layer)
	case choices < 0:
		return false, fmt.Errorf("%w: the count of choices is %d, and cannot be negative", errs.ErrArgument, choices)
	case wave < 0 || wave >= waves:
		return false, fmt.Errorf("%w: %d choices take %d waves, numbered from 0, and no wave %d", errs.ErrArgument, choices, waves, wave)
	case outOfRange > r.reported:
		err = fmt.Errorf("%w: earlier calls had %d choices that name no expert, and those got the slot -1; pad with -1", errs.ErrArgument, outOfRange-r.reported)
		r.reported = outOfRange
		return false, err
	}
	capture, err := r.graphs.Capture(stream)
	switch captured = capture != 0; {
	case err != nil:
		return false, err
	case captured && t.Yields:
		return false, fmt.Errorf("%w: an expert table that yields cannot be captured, since its memory may go at any time", errs.ErrArgument)
	case r.open && t.Yields && stream != r.stream:
		return false, fmt.Errorf("%w: the call is on another stream than the one before it; call Join in between", errs.ErrArgument)
	case !r.open && stream != r.stream && !captured:
		err = r.graphs.Follow(stream, r.joined)
	}
	if err == nil && t.Yields {
		err = t.reservation.Resume()
	}
	if err == nil {
		r.open, r.stream = true, stream
	}
	return captured, err
}

// Join ends a pass. With none open it does nothing.
func (t *Table) Join() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := &t.runner
	if !r.open || t.closed {
		return nil
	}
	capture, err := r.graphs.Capture(r.stream)
	if err == nil && capture == 0 {
		err = r.order(r.joined, r.stream, r.beside.ID())
	}
	if err == nil && t.Yields {
		r.last, err = r.beside.Fence()
	}
	if err != nil && !errors.Is(err, vram.ErrLost) {
		return err
	}
	if r.open = false; t.Yields {
		t.reservation.Leave(r.last)
	}
	return nil
}

// close waits until the device is done with the table, and frees the events and the stream.
func (r *runner) close(t *Table) (err error) {
	if r.beside == nil {
		return nil
	}
	if t.Yields && !r.open {
		err = r.beside.Sync()
	} else {
		err = r.graphs.Drain()
	}
	if err != nil && !errors.Is(err, vram.ErrLost) {
		return err
	}
	err = r.beside.Close()
	for _, event := range []vram.Event{r.fork, r.joined} {
		if event != 0 {
			err = errors.Join(err, t.port.DestroyEvent(event))
		}
	}
	r.beside, r.open, t.closed = nil, false, true
	return err
}
