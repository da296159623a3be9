package host

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/kernel"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/nvme"
)

// decoderPatience is how long a load waits for the decoders: enough to load a compiled one, not to compile.
const decoderPatience = 50 * time.Millisecond

// EnableDecoding takes scratch bytes of the device's memory, and gets its decoder in the background.
// A host that packs needs it on every port.
func (p *Port) EnableDecoding(scratch int64) error {
	h := p.host
	err := p.EnableUnpacking(scratch, func() (pipeline.Decoder, error) {
		return kernel.OpenParcels(h.ctx, p.Device.Device, h.opts.Cache, p.Counters)
	})
	if err == nil {
		h.work.Go(func() {
			if err := p.AwaitDecoder(h.ctx); errors.Is(err, pipeline.ErrCannotUnpack) && h.ctx.Err() == nil {
				h.opts.Logger.Warn("moving raw bytes", "cause", err)
			}
		})
	}
	return err
}

func (h *Host) awaitDecoders(ctx context.Context) error {
	for _, p := range h.Ports {
		if err := p.AwaitDecoder(ctx); err != nil && !p.lost() {
			return err
		}
	}
	return nil
}

// openPacks finds what the cache folder has of the model.
func (m *model) openPacks(ctx context.Context) {
	h := m.host
	if !h.opts.Pack || len(m.manifest.Opened) == 0 {
		return
	}
	files := make([]pack.File, len(m.manifest.Opened))
	for i, f := range m.manifest.Opened {
		files[i] = f
	}
	m.packs = pack.Open(ctx, h.opts.Cache, m.manifest.Served(), files)
	if m.packs.Complete() || m.packs.Generation() > 0 { // it has at least some segments
		ctx, cancel := context.WithTimeout(ctx, decoderPatience)
		defer cancel()
		_ = h.awaitDecoders(ctx) // until then, bytes move raw
	}
}

// Pack packs what the cache folder lacks of the model, at full speed. The caller keeps the tenancy open meanwhile.
func (t *Tenancy) Pack(ctx context.Context, progress func(bytes int64)) error {
	m := t.model
	if m.packs == nil {
		return fmt.Errorf("%w: the store was opened without packing; set its pack option", errs.ErrArgument)
	}
	if _, err := m.packs.Pack(ctx, pack.PackOptions{Workers: runtime.GOMAXPROCS(0), Progress: progress}); err != nil {
		return err
	}
	if err := m.dismissPacker(ctx); err != nil {
		return err
	}
	if err := m.host.awaitDecoders(ctx); !errors.Is(err, pipeline.ErrCannotUnpack) {
		return err
	}
	return nil // it has been logged, and each raw fetch is counted
}

// PackForHolding readies the model's packed form for a schedule or a table, and reports whether there may be one.
// One that yields is made behind its caller's back, so it is refused rather than made to wait.
func (t *Tenancy) PackForHolding(ctx context.Context, yields bool) (packed bool, _ error) {
	switch packs := t.model.packs; {
	case packs == nil:
		return false, nil
	case yields && (!packs.Complete() || t.port.MaxParcel() == 0 && !t.port.CannotUnpack()):
		return false, fmt.Errorf("%w: the model is still being packed", errs.ErrBusy)
	}
	if err := t.Pack(ctx, nil); errors.Is(err, nvme.ErrCacheFull) || errors.Is(err, nvme.ErrCacheUnwritable) {
		t.port.Warn("what could not be packed moves raw", "cause", err)
	} else if err != nil {
		return false, err
	}
	return t.port.AwaitDecoder(ctx) == nil, context.Cause(ctx)
}

// OpenExperts loads the kernels of expert tables on the port's device.
func (p *Port) OpenExperts(ctx context.Context) (*kernel.Experts, error) {
	return kernel.OpenExperts(ctx, p.Device.Device, p.host.opts.Cache, p.Counters)
}
