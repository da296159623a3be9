package backend

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Placements is one model on one or more devices, acted on as [Each] does.
type Placements []Placement

// Pin pins the groups on all of them or on none.
func (ps Placements) Pin(ctx context.Context, groups []int) error {
	var undoing struct {
		sync.Mutex
		steps []func()
	}
	err := Each(ps, func(p Placement) error {
		undo, err := p.Pin(ctx, groups)
		if err == nil {
			undoing.Lock()
			defer undoing.Unlock()
			undoing.steps = append(undoing.steps, undo)
		}
		return err
	})
	if err != nil {
		for _, undo := range undoing.steps {
			undo()
		}
	}
	return err
}

// Unpin is [Placement.Unpin] on each.
func (ps Placements) Unpin(groups []int) error {
	return Each(ps, func(p Placement) error { return p.Unpin(groups) })
}

// Sleep is [Placement.Sleep] on each.
func (ps Placements) Sleep(ctx context.Context, to stats.Tier) error {
	if err := CheckSleep(to); err != nil {
		return err
	}
	return Each(ps, func(p Placement) error { return p.Sleep(ctx, to) })
}

// CheckSleep refuses a tier that nothing sleeps in.
func CheckSleep(to stats.Tier) error {
	if to != stats.RAM && to != stats.NVMe {
		return fmt.Errorf("%w: a model sleeps in ram or nvme, not %s", errs.ErrArgument, to)
	}
	return nil
}

// Wake is [Placement.Wake] on each.
func (ps Placements) Wake(ctx context.Context, groups []int) error {
	return Each(ps, func(p Placement) error { return p.Wake(ctx, groups) })
}

// SetPriority is [Placement.SetPriority] on each.
func (ps Placements) SetPriority(priority int) error {
	return Each(ps, func(p Placement) error { return p.SetPriority(priority) })
}

// Pack packs through the first device that is not lost. They share the cache folder.
func (ps Placements) Pack(ctx context.Context, progress func(bytes int64)) error {
	err := ps[0].Pack(ctx, progress)
	if len(ps) > 1 && errors.Is(err, vram.ErrLost) {
		return ps[1:].Pack(ctx, progress)
	}
	return err
}

// Retire takes the model out of use on all of them or on none.
func (ps Placements) Retire() error {
	if len(ps) == 0 {
		return nil
	}
	return ps[0].Retire(ps[1:].Retire)
}

// Free is [Placement.Free] on each.
func (ps Placements) Free(ctx context.Context) (err error) {
	for _, p := range ps {
		err = errors.Join(err, p.Free(ctx))
	}
	return err
}
