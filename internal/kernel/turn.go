package kernel

import (
	"context"
	_ "embed"
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/tierstore/tierstore/internal/nvrtc"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

var (
	//go:embed turn.cu
	turnSource string
	//go:embed turn.ptx
	turnPTX []byte

	turnCode = code{nvrtc.Program{Name: "turn", Source: turnSource}, turnPTX}
)

// TurnLog is what the device notes of the stretches of a schedule's steps that it has run.
type TurnLog struct {
	dev    vram.Device
	module *Module // nil where the host can run it
	// The next step; the stretches that began at another; and for each step, the replays that began there and ended before it.
	words []atomic.Uint64
}

// TurnLogSize returns the pinned memory that a log of so many steps needs.
func TurnLogSize(steps int) int64 { return 8 * int64(2+2*(steps+1)) }

// OpenTurnLog starts a log in mem.
func OpenTurnLog(ctx context.Context, dev vram.Device, mem []byte, c *stats.Counters) (_ *TurnLog, err error) {
	clear(mem)
	l := &TurnLog{dev: dev, words: Words[atomic.Uint64](mem)}
	if kernels := dev.Kernels(); kernels != nil {
		l.module, err = openModule(ctx, kernels, c, turnCode, func() (toolchain, error) {
			return toolchain{}, errors.New("it is too small to be worth finding a compiler")
		})
	}
	return l, err
}

// Words returns memory that a device also uses as the values that it holds.
func Words[T any](mem []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(mem))), uintptr(len(mem))/unsafe.Sizeof(*new(T)))
}

// Address returns where a device finds pinned memory.
func Address[T any](mem []T) vram.Ptr { return vram.Ptr(unsafe.Pointer(unsafe.SliceData(mem))) }

// Note queues the note that the steps from one up to another have run. In a capture, each replay is counted.
func (l *TurnLog) Note(s vram.StreamID, from, to int, captured bool) error {
	var replayed uint64
	if captured {
		replayed = 1
	}
	if l.module != nil {
		return l.module.launch(uintptr(s), l.module.kernel.function, 1, 1, uint64(Address(l.words)), uint64(from), uint64(to), replayed)
	}
	return l.dev.Call(s, func() error {
		if next := l.words[0].Swap(uint64(to)); from != 0 && uint64(from) != next {
			l.words[1].Add(1)
		}
		l.words[2+2*from].Add(replayed)
		l.words[3+2*to].Add(replayed)
		return nil
	})
}

// Faults returns how many stretches have begun out of turn.
func (l *TurnLog) Faults() uint64 { return l.words[1].Load() }

// Replays returns how often each step has been replayed, and in how many graphs. It reports false if it came between two writes of one note.
func (l *TurnLog) Replays() (steps []int64, graphs int64, ok bool) {
	var running int64
	for i := 2; i < len(l.words); i += 2 {
		began, ended := int64(l.words[i].Load()), int64(l.words[i+1].Load())
		running, graphs = running+began-ended, graphs+began
		steps = append(steps, running)
	}
	return steps[:len(steps)-1], graphs, running == 0
}

// Close unloads the kernel. Its launches must have finished.
func (l *TurnLog) Close() error {
	if l.module == nil {
		return nil
	}
	return l.module.Close()
}
