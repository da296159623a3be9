package cudatest

import "slices"

// Call is a function of the driver, and the CUresult that it is to give.
type Call struct {
	Name   string
	Result int
}

// The calls that open and close a context, and those around each of its methods.
var (
	Retain   = OK("cuDevicePrimaryCtxRetain")
	Release  = OK("cuDevicePrimaryCtxRelease_v2")
	Push     = OK("cuCtxPushCurrent_v2")
	Exchange = OK("cuThreadExchangeStreamCaptureMode")
	Pop      = OK("cuCtxPopCurrent_v2")
)

// CapturingStream is the one stream that the driver says is being captured into a graph.
const CapturingStream = 0xCA97

// OK returns a call that succeeds.
func OK(name string) Call { return Call{Name: name} }

// Fails returns c with another result.
func (c Call) Fails(result int) Call { return Call{c.Name, result} }

// Within returns calls with the entering of a context before, and the restoring after.
func Within(calls ...Call) []Call {
	return slices.Concat([]Call{Push, Exchange}, calls, []Call{Exchange, Pop})
}
