package host

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/text"
)

// packAfter is how long after the latest first fetch of any block the background may pack.
const packAfter = 100 * time.Millisecond

// packing keeps the background out of the way.
type packing struct {
	turn chan struct{} // held by the model that is being packed

	mu            sync.Mutex
	firstLoads    int // under way
	lastFirstLoad time.Time
}

// NoteFirstLoad counts a block's first load beginning or ending.
func (p *Port) NoteFirstLoad(change int) {
	if k := &p.host.packing; p.host.opts.Pack {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.firstLoads, k.lastFirstLoad = k.firstLoads+change, time.Now()
	}
}

// untilFirstLoadsEnd waits until no model has been loading for the first time for a while.
func (k *packing) untilFirstLoadsEnd(ctx context.Context) error {
	for {
		k.mu.Lock()
		quiet := time.Until(k.lastFirstLoad.Add(packAfter))
		if k.firstLoads > 0 {
			quiet = packAfter
		}
		k.mu.Unlock()
		if quiet <= 0 {
			return nil
		}
		select {
		case <-time.After(quiet):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// packer is one model's packing in the background.
type packer struct {
	cancel context.CancelFunc
	done   chan struct{}
}

// packInBackground is called with Host.mu held.
func (m *model) packInBackground() {
	h := m.host
	if m.packs == nil || m.packer != nil || m.packs.Complete() || m.ctx.Err() != nil {
		return
	}
	ctx, cancel := context.WithCancel(m.ctx)
	p := &packer{cancel, make(chan struct{})}
	m.packer = p
	m.work.Go(func() {
		defer close(p.done)
		defer cancel()
		err := m.packGently(ctx)
		failed := err != nil && ctx.Err() == nil
		h.mu.Lock()
		if !failed { // else there is no second try
			m.packer = nil
		}
		name := m.name
		h.mu.Unlock()
		if failed && !errors.Is(err, pipeline.ErrCannotUnpack) {
			h.opts.Logger.Warn("packing stopped; the rest moves raw", "model", text.Safe(name), "cause", err)
		}
	})
}

func (m *model) packGently(ctx context.Context) error {
	h := m.host
	select {
	case h.packing.turn <- struct{}{}:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	defer func() { <-h.packing.turn }()
	if err := h.awaitDecoders(ctx); err != nil {
		return err
	}
	if err := m.checkRoomToPack(ctx); err != nil {
		return err
	}
	_, err := m.packs.Pack(ctx, pack.PackOptions{Workers: max(runtime.GOMAXPROCS(0)/4, 1), Pause: h.packing.untilFirstLoadsEnd})
	return err
}

// dismissPacker is for when all has been packed. The background may still be at a segment that was done without it.
func (m *model) dismissPacker(ctx context.Context) error {
	h := m.host
	h.mu.Lock()
	p := m.packer
	h.mu.Unlock()
	if p == nil {
		return nil
	}
	p.cancel()
	select {
	case <-p.done:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	m.packInBackground() // what was found damaged meanwhile
	return nil
}

// checkRoomToPack keeps work that nobody asked for from evicting published weights, which cannot be made again.
func (m *model) checkRoomToPack(ctx context.Context) error {
	folder, err := m.host.opts.Cache.List(ctx)
	if missing := m.packs.Report().MissingBytes; err == nil && folder.Bytes+missing > folder.Limit {
		return fmt.Errorf("the cache folder lacks room for %s more; prune it, raise its limit, or run `tierctl pack`, which evicts", size.Format(missing))
	}
	return err
}
