package cuda

// #include "driver.h"
import "C"

// Drain waits for all work in the context, whoever queued it.
func (c *Context) Drain() error { return c.check(C.ts_drain(c.c)) }

// Capture returns zero unless the stream is capturing, and else a number that no other capture has.
func (c *Context) Capture(stream uintptr) (uint64, error) {
	r := C.ts_capture(c.c, C.uintptr_t(stream))
	return uint64(r.value), c.check(r)
}

// Mark is Record on a stream that may be capturing.
func (c *Context) Mark(event, stream uintptr) error {
	return c.check(C.ts_mark(c.c, C.uintptr_t(event), C.uintptr_t(stream)))
}

// Follow is Wait on a stream that may be capturing.
func (c *Context) Follow(stream, event uintptr) error {
	return c.check(C.ts_follow(c.c, C.uintptr_t(stream), C.uintptr_t(event)))
}

// BeginCapture sends the stream's further work into a graph.
func (c *Context) BeginCapture(stream uintptr) error {
	return c.check(C.ts_begin_capture(c.c, C.uintptr_t(stream)))
}

// EndCapture returns the graph, ready to launch.
func (c *Context) EndCapture(stream uintptr) (uintptr, error) {
	return c.value(C.ts_end_capture(c.c, C.uintptr_t(stream)))
}

// Replay queues a graph.
func (c *Context) Replay(graph, stream uintptr) error {
	return c.check(C.ts_replay(c.c, C.uintptr_t(graph), C.uintptr_t(stream)))
}

// DestroyGraph frees a graph once its replays are done.
func (c *Context) DestroyGraph(graph uintptr) error {
	return c.freed(C.ts_destroy_graph(c.c, C.uintptr_t(graph)))
}
