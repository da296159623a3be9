package nvme

import (
	"runtime"
	"strings"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// goHandler is the SIGBUS handler, once it has been seen to be Go's.
var goHandler atomic.Uintptr

// faultsAreSurvivable reports whether Go still handles SIGBUS. A host program can
// take the signal over at any time, as Python's faulthandler does, and a fault in
// a mapping would then kill it.
func faultsAreSurvivable() bool {
	var action struct{ handler, flags, restorer, mask uintptr }
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(unix.SIGBUS), 0, uintptr(unsafe.Pointer(&action)), 8, 0, 0)
	if errno != 0 || action.handler == 0 {
		return false
	}
	if action.handler == goHandler.Load() {
		return true
	}
	if f := runtime.FuncForPC(action.handler); f == nil || !strings.HasPrefix(f.Name(), "runtime.") {
		return false
	}
	goHandler.Store(action.handler)
	return true
}
