package tiered

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/tierstore/tierstore/internal/control/wire"
)

// digest is equal for two models if they have the same bytes at the same offsets in the same groups.
func (m *Model) digest() string {
	hash := xxh3.New()
	_, _ = hash.WriteString(m.source.version())
	var row []byte
	for i := range m.groups {
		g := &m.groups[i]
		row = fmt.Appendf(row[:0], "%q %t %v", g.Name, g.Expert, g.Blocks)
		for _, it := range g.Items {
			for _, n := range []int64{int64(it.Tensor), it.Offset, it.Region.Offset, it.Region.Run, it.Region.Stride, it.Region.Rows} {
				row = binary.AppendVarint(row, n)
			}
		}
		_, _ = hash.Write(row)
	}
	return fmt.Sprintf("%x/%d", hash.Sum128().Bytes(), m.layout.BlockSize)
}

// attach finds the model that the client describes, and loads it if nobody has.
func (b *borrower) attach(ctx context.Context, p wire.AttachParams[Group]) (wire.Attached, error) {
	s := b.store
	done, err := s.shelf.takeTurn(ctx, p.Digest)
	if err != nil {
		return wire.Attached{}, err
	}
	defer done()
	models := s.loadedModels()
	var m *Model
	if i := slices.IndexFunc(models, func(m *Model) bool { return m.identity() == p.Digest }); i >= 0 {
		if m = models[i]; p.Priority != 0 {
			_ = m.SetPriority(p.Priority) // if it has just been unloaded, the next call says so
		}
	} else if m, err = s.loadFor(ctx, p); err != nil {
		return wire.Attached{}, err
	}
	s.supersede(m)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ended {
		return wire.Attached{}, errConsumerClosed
	}
	b.lastModel++
	b.models[b.lastModel] = m
	s.shelf.mu.Lock()
	defer s.shelf.mu.Unlock()
	m.lending.attached++
	return wire.Attached{Model: b.lastModel, Name: m.name}, nil
}

func (s *Store) loadFor(ctx context.Context, p wire.AttachParams[Group]) (m *Model, err error) {
	opts := LoadOptions{Name: p.Name, Priority: p.Priority, Groups: p.Groups, Alone: p.Alone, With: p.With}
	if p.Path == "" && len(p.With) > 0 {
		opts.With = p.With[1:]
		m, err = s.Find(ctx, p.With[0], opts)
	} else {
		m, err = s.LoadWith(ctx, p.Path, opts)
	}
	if err != nil {
		return nil, fmt.Errorf("in the server: %w", err)
	}
	if m.identity() != p.Digest {
		err := fmt.Errorf("the server finds other weights in %s than this process does: both must see the same files at the same paths, unless %w", quote(m.name), ErrChanged)
		return nil, errors.Join(err, m.Unload(context.WithoutCancel(ctx)))
	}
	s.shelf.mu.Lock()
	defer s.shelf.mu.Unlock()
	m.lending.keeper = clients
	return m, nil
}

func (b *borrower) detach(id uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if m := b.models[id]; m != nil {
		delete(b.models, id)
		b.store.shelf.mu.Lock()
		defer b.store.shelf.mu.Unlock()
		m.lending.attached--
		b.store.borrowers.running.Go(m.tidy)
	}
}

func (b *borrower) model(id uint64) (*Model, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if m := b.models[id]; m != nil {
		return m, nil
	}
	if 0 < id && id <= b.lastModel { // the client's Unload overtook this call
		return nil, fmt.Errorf("the model is %w: it was unloaded", ErrClosed)
	}
	return nil, fmt.Errorf("%w: no model is attached as %d", ErrArgument, id)
}

func (b *borrower) countHits(hits map[uint64]int64) {
	for id, n := range hits {
		if m, err := b.model(id); err == nil {
			m.counters.Hit(b.store.topTier, n)
		}
	}
}

func (b *borrower) setPriority(_ context.Context, p wire.PriorityParams) (any, error) {
	m, err := b.model(p.Model)
	if err != nil {
		return nil, err
	}
	return nil, m.SetPriority(p.Priority)
}

func (b *borrower) pack(ctx context.Context, model uint64) (any, error) {
	m, err := b.model(model)
	if err != nil {
		return nil, err
	}
	return nil, m.Pack(ctx, nil)
}
