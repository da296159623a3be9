package cuda

import (
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/internal/health"
)

// Results of the driver that bear on a device's health.
const (
	deinitialized       = 4
	invalidContext      = 201
	eccUncorrectable    = 214
	nvlinkUncorrectable = 220
	contained           = 226
	illegalAddress      = 700
	launchTimeout       = 702
	contextDestroyed    = 709
	deviceAssert        = 710
	hardwareStack       = 714
	illegalInstruction  = 715
	misalignedAddress   = 716
	invalidAddressSpace = 717
	invalidPC           = 718
	launchFailed        = 719
	tensorMemoryLeak    = 721
	mpsClientTerminated = 810
	externalDevice      = 911
	unknown             = 999
)

// step is the part of a call in which the driver failed.
type step int

const (
	entering step = iota
	working
	restoring
)

// judge tells m how a call failed, and returns the call's error. If only the
// restoring failed, the work stands: its caller must go on to free what was
// made, and to wait for what was queued.
func judge(m *health.Monitor, during step, failure, restoreFailure error) error {
	m.FailedCalls.Inc()
	if failure != nil {
		if during == entering {
			m.EnterFailures.Inc()
			failure = fmt.Errorf("entering the device's context: %w", failure)
		}
		weigh(m, during, failure)
	}
	if restoreFailure != nil {
		m.RestoreFailures.Inc()
		weigh(m, restoring, fmt.Errorf("restoring the caller's context: %w", restoreFailure))
	}
	if lost := m.Lost(); lost != nil {
		return lost
	}
	return failure
}

func weigh(m *health.Monitor, during step, err error) {
	failure, _ := errors.AsType[*Error](err)
	switch code := failure.Code; {
	case fatal(code), during == entering && (code == invalidContext || code == contextDestroyed):
		_ = m.Lose(err) // judge returns it
	case code == OutOfMemory && during != restoring:
	case code == unknown, during != working:
		m.Degrade(err)
	}
}

// fatal reports whether no work can be trusted after this result, from whichever call.
func fatal(code int) bool {
	switch code {
	case contained, illegalAddress, launchTimeout, deviceAssert, hardwareStack, illegalInstruction, misalignedAddress,
		invalidAddressSpace, invalidPC, launchFailed, tensorMemoryLeak, mpsClientTerminated, externalDevice:
		return true // sticky, by the reference of CUDA 13
	case eccUncorrectable, nvlinkUncorrectable:
		return true // any byte on the device may be wrong
	}
	return code == deinitialized
}
