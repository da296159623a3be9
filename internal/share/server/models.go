package server

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/engine"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/roster"
	"github.com/tierstore/tierstore/nvme"
)

// attach finds the model that the client describes, and loads it if nobody has.
func (b *borrower) attach(ctx context.Context, p wire.AttachParams[catalog.Group]) (wire.Attached, error) {
	s := b.server
	done, err := s.shelf.takeTurn(ctx, p.Digest)
	if err != nil {
		return wire.Attached{}, err
	}
	defer done()
	if err := b.engine.Err(); err != nil {
		return wire.Attached{}, err
	}
	models := s.roster.Models()
	var m *roster.Model
	if i := slices.IndexFunc(models, func(m *roster.Model) bool {
		if m.Digest() != p.Digest {
			return false
		}
		placed, err := m.On(b.engine)
		return err == nil && placed.(*engine.Placement).Narrow(ctx)
	}); i >= 0 {
		if m = models[i]; p.Priority != 0 {
			_ = m.Placements.SetPriority(p.Priority) // if it has just been unloaded, the next call says so
		}
	} else if m, err = s.loadFor(ctx, p); err != nil {
		return wire.Attached{}, err
	}
	s.supersede(m)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ended {
		return wire.Attached{}, errs.ErrConsumerClosed
	}
	b.lastModel++
	b.models[b.lastModel] = m
	s.shelf.change(m, func(l *lending) { l.attached++ })
	return wire.Attached{Model: b.lastModel, Name: m.Name}, nil
}

// loadFor loads for every device, as the next client may be another's.
func (s *Server) loadFor(ctx context.Context, p wire.AttachParams[catalog.Group]) (m *roster.Model, err error) {
	req := roster.Request{Request: backend.Request{Name: p.Name, Priority: p.Priority}, On: s.roster.Backends, Groups: p.Groups, Alone: p.Alone, With: p.With}
	if p.Path == "" && len(p.With) > 0 {
		req.With = p.With[1:]
		m, err = s.roster.Find(ctx, p.With[0], req)
	} else {
		m, err = s.roster.Load(ctx, p.Path, req)
	}
	if err != nil {
		return nil, fmt.Errorf("in the server: %w", err)
	}
	if m.Digest() != p.Digest {
		err := fmt.Errorf("the server finds other weights in %s than this process does: both must see the same files at the same paths, unless %w", errs.Quote(m.Name), nvme.ErrChanged)
		return nil, errors.Join(err, m.Unload(context.WithoutCancel(ctx)))
	}
	s.shelf.change(m, func(l *lending) { l.keeper = clients })
	return m, nil
}

func (b *borrower) detach(id uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if m, s := b.models[id], b.server; m != nil {
		delete(b.models, id)
		s.shelf.change(m, func(l *lending) { l.attached-- })
		s.borrowers.running.Go(func() { s.tidy(m) })
	}
}

// model returns a model that the client has attached, and its placement on the client's device.
func (b *borrower) model(id uint64) (*roster.Model, *engine.Placement, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if m := b.models[id]; m != nil {
		p, err := m.On(b.engine)
		if err != nil {
			return nil, nil, err
		}
		return m, p.(*engine.Placement), nil
	}
	if 0 < id && id <= b.lastModel { // the client's Unload overtook this call
		return nil, nil, fmt.Errorf("the model is %w: it was unloaded", errs.ErrClosed)
	}
	return nil, nil, fmt.Errorf("%w: no model is attached as %d", errs.ErrArgument, id)
}

func (b *borrower) countHits(hits map[uint64]int64) {
	for id, n := range hits {
		if _, p, err := b.model(id); err == nil {
			p.CountHits(n)
		}
	}
}

func (b *borrower) setPriority(_ context.Context, params wire.PriorityParams) (any, error) {
	_, p, err := b.model(params.Model)
	if err != nil {
		return nil, err
	}
	return nil, p.SetPriority(params.Priority)
}

func (b *borrower) pack(ctx context.Context, model uint64) (any, error) {
	_, p, err := b.model(model)
	if err != nil {
		return nil, err
	}
	return nil, p.Pack(ctx, nil)
}
