package tiered

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/text"
)

// packAfter is how long after the latest first fetch of any block the background may pack.
const packAfter = 100 * time.Millisecond

// packInBackground is called with Store.mu held.
func (m *Model) packInBackground() {
	s := m.store
	if m.packs == nil || m.packing || m.packs.Complete() || m.usable() != nil {
		return
	}
	m.packing = true
	m.work.Go(func() {
		select {
		case s.packTurn <- struct{}{}: // one model at a time
		case <-m.ctx.Done():
			return
		}
		defer func() { <-s.packTurn }()
		err := s.pipe.AwaitDecoder(m.ctx)
		if err == nil {
			err = m.checkRoomToPack()
		}
		if err == nil {
			_, err = m.packs.Pack(m.ctx, pack.PackOptions{Workers: max(runtime.GOMAXPROCS(0)/4, 1), Pause: s.untilFirstLoadsEnd})
		}
		if err != nil && m.ctx.Err() == nil && !errors.Is(err, pipeline.ErrCannotUnpack) {
			s.opts.Logger.Warn("packing stopped; the rest moves raw", "model", text.Safe(m.name), "cause", err)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		m.packing = err != nil // no second try
	})
}

// checkRoomToPack keeps work that nobody asked for from evicting published weights, which cannot be made again.
func (m *Model) checkRoomToPack() error {
	folder, err := m.store.cache.List(m.ctx)
	if missing := m.packs.Report().MissingBytes; err == nil && folder.Bytes+missing > folder.Limit {
		return fmt.Errorf("the cache folder lacks room for %s more; prune it, raise its limit, or run `tierctl pack`, which evicts", size.Format(missing))
	}
	return err
}

// untilFirstLoadsEnd waits until no model has been loading for the first time for a while.
func (s *Store) untilFirstLoadsEnd(ctx context.Context) error {
	for {
		s.mu.Lock()
		quiet := time.Until(s.lastFirstLoad.Add(packAfter))
		if s.firstLoads > 0 {
			quiet = packAfter
		}
		s.mu.Unlock()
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

// noteFirstLoad counts one beginning or ending. It is called with Store.mu held.
func (s *Store) noteFirstLoad(change int) {
	if s.opts.Pack {
		s.firstLoads, s.lastFirstLoad = s.firstLoads+change, time.Now()
	}
}
