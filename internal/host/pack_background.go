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

// packInBackground is called with Host.mu held.
func (m *model) packInBackground() {
	h := m.host
	if m.packs == nil || m.packing || m.packs.Complete() || m.ctx.Err() != nil {
		return
	}
	m.packing = true
	m.work.Go(func() {
		select {
		case h.packing.turn <- struct{}{}:
		case <-m.ctx.Done():
			return
		}
		defer func() { <-h.packing.turn }()
		err := h.awaitDecoders(m.ctx)
		if err == nil {
			err = m.checkRoomToPack()
		}
		if err == nil {
			_, err = m.packs.Pack(m.ctx, pack.PackOptions{Workers: max(runtime.GOMAXPROCS(0)/4, 1), Pause: h.packing.untilFirstLoadsEnd})
		}
		h.mu.Lock()
		m.packing = err != nil // no second try
		name := m.name
		h.mu.Unlock()
		if err != nil && m.ctx.Err() == nil && !errors.Is(err, pipeline.ErrCannotUnpack) {
			h.opts.Logger.Warn("packing stopped; the rest moves raw", "model", text.Safe(name), "cause", err)
		}
	})
}

// checkRoomToPack keeps work that nobody asked for from evicting published weights, which cannot be made again.
func (m *model) checkRoomToPack() error {
	folder, err := m.host.opts.Cache.List(m.ctx)
	if missing := m.packs.Report().MissingBytes; err == nil && folder.Bytes+missing > folder.Limit {
		return fmt.Errorf("the cache folder lacks room for %s more; prune it, raise its limit, or run `tierctl pack`, which evicts", size.Format(missing))
	}
	return err
}
