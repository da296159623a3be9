package kernel

import (
	"context"
	_ "embed"
	"errors"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/nvrtc"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

var (
	//go:embed experts.cu
	expertsSource string
	//go:embed choose.ptx
	expertsPTX []byte

	expertsCode = code{nvrtc.Program{Name: "choose", Source: "#define ONLY_FUNCTIONS\n" + codec.CUDASource + expertsSource}, expertsPTX}
)

// teams are the blocks of a move. Those that work ahead are few, since they share the GPU with the caller's kernels.
type teams struct{ readers, ahead, unpackers uint32 }

// Experts runs the pools of expert tables on any device: with kernels on a GPU, and else with their twins in Go.
type Experts struct {
	dev    vram.Device
	module *Module // nil where the host can address the device's memory
	move   uintptr
	teams
}

// OpenExperts loads the kernels, which may take compiling them.
func OpenExperts(ctx context.Context, dev vram.Device, cache *nvme.Cache, c *stats.Counters) (_ *Experts, err error) {
	x, gpu := &Experts{dev: dev, teams: teams{192, 32, 768}}, dev.Kernels()
	if gpu == nil {
		return x, nil
	}
	if x.module, err = openModule(ctx, gpu, c, expertsCode, compilerFor(gpu, cache, c)); err != nil {
		return nil, err
	}
	if x.move, err = gpu.Function(x.module.kernel.module, "move"); err != nil {
		return nil, errors.Join(err, x.Close())
	}
	return x, nil
}

// Call wants those of a layer's experts from First up to End that are among some choices.
type Call struct {
	Layer, First, End int
	Choices, Slots    vram.Ptr // Slots may be zero
	Count             int
	Wide              bool // both are int64, and not int32
}

// Bring queues all that gives the wanted experts their slots. After an error the pool must be reset.
func (x *Experts) Bring(s vram.StreamID, p *Pool, c Call) error {
	if x.module == nil {
		return x.dev.Call(s, func() error { return p.bring(c) })
	}
	if err := x.choose(s, p, c, 0, 0); err != nil {
		return err
	}
	blocks := x.readers
	if p.Cells > 0 {
		blocks += x.unpackers
	}
	return x.module.launch(uintptr(s), x.move, blocks, codec.KernelThreads, uint64(p.State), 0, uint64(x.readers))
}

// Ahead starts to fetch at most so many experts that a later call will want: with no choices, any from First up to End.
// They come on the stream beside, which fork holds up until s has got here. The pool's next call waits for them by itself.
func (x *Experts) Ahead(s, beside vram.StreamID, fork func() error, p *Pool, c Call, most int) error {
	if x.module == nil {
		return x.dev.Call(s, func() error { return p.ahead(c, most) })
	}
	if err := x.choose(s, p, c, most, x.ahead); err != nil {
		return err
	}
	if fork() != nil { // the next call waits for the move, so it must run somewhere
		beside = s
	}
	return x.module.launch(uintptr(beside), x.move, x.ahead, codec.KernelThreads, uint64(p.State), 1, uint64(x.ahead))
}

func (x *Experts) choose(s vram.StreamID, p *Pool, c Call, most int, blocks uint32) error {
	var wide uint64
	if c.Wide {
		wide = 1
	}
	return x.module.launch(uintptr(s), x.module.kernel.function, 1, codec.KernelThreads, uint64(p.State),
		uint64(c.Layer), uint64(c.First), uint64(c.End), uint64(c.Choices), uint64(c.Count), wide, uint64(c.Slots), uint64(most), uint64(blocks))
}

// Close unloads the kernels. Their launches must have finished.
func (x *Experts) Close() error {
	if x.module == nil {
		return nil
	}
	return x.module.Close()
}
