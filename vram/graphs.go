package vram

import (
	"errors"

	"github.com/tierstore/tierstore/internal/cuda"
)

// Graph names work that was captured.
type Graph uintptr

// Graphs captures a stream's work and replays it, as CUDA graphs do. Copies and kernels go
// into a capture as they are queued, and events only by way of Mark and Follow.
// Only this package implements it, and it may gain methods.
type Graphs interface {
	// Begin sends further work on s, which is not the default stream, into a graph.
	// The device none returns [errors.ErrUnsupported].
	Begin(s StreamID) error
	// End fails if a stream that followed s into the capture has not been followed back.
	End(s StreamID) (Graph, error)
	Replay(g Graph, s StreamID) error
	Destroy(g Graph) error

	// Capture returns zero unless s is capturing, and else a number that no other capture has.
	Capture(s StreamID) (uint64, error)
	// Mark and Follow are [Device.Record] and [Device.Wait] for streams that may be capturing.
	// An event that was marked in a capture can be followed only in that capture.
	Mark(e Event, s StreamID) error
	Follow(s StreamID, e Event) error
	// Drain waits for the work of every stream, since nobody knows where a graph was replayed.
	Drain() error
}

type gpuGraphs struct{ ctx *cuda.Context }

func (g *gpu) Graphs() Graphs { return gpuGraphs{g.ctx} }

func (g gpuGraphs) Begin(s StreamID) error        { return g.ctx.BeginCapture(onAnyThread(s)) }
func (g gpuGraphs) End(s StreamID) (Graph, error) { return as[Graph](g.ctx.EndCapture(onAnyThread(s))) }
func (g gpuGraphs) Replay(gr Graph, s StreamID) error {
	return g.ctx.Replay(uintptr(gr), onAnyThread(s))
}
func (g gpuGraphs) Destroy(gr Graph) error             { return g.ctx.DestroyGraph(uintptr(gr)) }
func (g gpuGraphs) Capture(s StreamID) (uint64, error) { return g.ctx.Capture(onAnyThread(s)) }
func (g gpuGraphs) Mark(e Event, s StreamID) error     { return g.ctx.Mark(uintptr(e), onAnyThread(s)) }
func (g gpuGraphs) Follow(s StreamID, e Event) error   { return g.ctx.Follow(onAnyThread(s), uintptr(e)) }
func (g gpuGraphs) Drain() error                       { return g.ctx.Drain() }

// hostGraphs never captures, and has nothing to wait for.
type hostGraphs struct{}

func (host) Graphs() Graphs { return hostGraphs{} }

func (hostGraphs) Begin(StreamID) error             { return errors.ErrUnsupported }
func (hostGraphs) End(StreamID) (Graph, error)      { return 0, errors.ErrUnsupported }
func (hostGraphs) Replay(Graph, StreamID) error     { return errors.ErrUnsupported }
func (hostGraphs) Destroy(Graph) error              { return errors.ErrUnsupported }
func (hostGraphs) Capture(StreamID) (uint64, error) { return 0, nil }
func (hostGraphs) Mark(Event, StreamID) error       { return nil }
func (hostGraphs) Follow(StreamID, Event) error     { return nil }
func (hostGraphs) Drain() error                     { return nil }
