package tiered

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/vram"
)

// This file is the server's half of leases across processes: its methods.
// borrower.go has what it keeps for each client, and connect.go the client's half.

func (s *Store) addLending(service *control.Service) {
	s.pool.OnRecall(func(slab uint64) {
		for _, b := range s.borrowers.list() {
			b.recall(wire.Recalled{Slabs: []uint64{slab}})
		}
	})
	service.Methods[wire.Borrow] = s.serveBorrow
	service.Methods[wire.Attach] = lendingMethod((*borrower).attach)
	service.Methods[wire.Acquire] = lendingMethod((*borrower).acquire)
	service.Methods[wire.Export] = lendingMethod((*borrower).export)
	service.Methods[wire.Hint] = lendingMethod((*borrower).hint)
	service.Methods[wire.Priority] = lendingMethod((*borrower).setPriority)
	service.Methods[wire.Pack] = lendingMethod((*borrower).pack)
	service.Methods[wire.Leave] = lendingMethod(func(b *borrower, _ context.Context, _ struct{}) (any, error) {
		b.end()
		return nil, nil
	})
	service.Notices = map[string]func(*control.Session, *control.Message) error{
		wire.Release:     lendingNotice((*borrower).release),
		wire.Detach:      lendingNotice((*borrower).detach),
		wire.EndConsumer: lendingNotice((*borrower).endConsumer),
		wire.Hits:        lendingNotice((*borrower).countHits),
		wire.Returned:    lendingNotice((*borrower).returned),
	}
}

var errNotBorrowing = fmt.Errorf("%w: %s must come first", ErrArgument, wire.Borrow)

func lendingMethod[P, R any](do func(*borrower, context.Context, P) (R, error)) control.Method {
	return control.Handle(func(ctx context.Context, c *control.Session, params P) (result R, err error) {
		b := sessionOf(c).borrower.Load()
		if b == nil {
			return result, errNotBorrowing
		}
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		defer context.AfterFunc(b.ctx, func() { cancel(errStoreClosed) })()
		return do(b, ctx, params)
	})
}

func lendingNotice[P any](do func(*borrower, P)) func(*control.Session, *control.Message) error {
	return func(c *control.Session, m *control.Message) error {
		b := sessionOf(c).borrower.Load()
		if b == nil {
			return errNotBorrowing
		}
		var params P
		err := m.Decode(&params)
		if err == nil {
			do(b, params)
		}
		return err
	}
}

func (s *Store) serveBorrow(_ context.Context, c *control.Session, m *control.Message) (any, error) {
	if err := s.enter(); err != nil {
		return nil, err
	}
	defer s.calls.Done()
	files, b := m.TakeFiles(), s.newBorrower(c)
	if len(files) != 1 || !sessionOf(c).borrower.CompareAndSwap(nil, b) {
		closeAll(files)
		return nil, fmt.Errorf("%w: %s comes once, with the reading end of a pipe", ErrArgument, wire.Borrow)
	}
	b.start(files[0])
	info := s.dev.Info()
	return wire.Lender{
		Device: info.Name, UUID: info.UUID, Granule: info.Granule,
		CacheDir: s.cache.Dir(), CacheSize: s.opts.CacheSize, Scratch: s.scratch,
	}, nil
}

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
	s.attaching.Lock()
	defer s.attaching.Unlock()
	models := s.loadedModels()
	var m *Model
	if i := slices.IndexFunc(models, func(m *Model) bool { return m.identity() == p.Digest }); i >= 0 {
		if m = models[i]; p.Priority != 0 {
			_ = m.SetPriority(p.Priority) // if it has just been unloaded, the next call says so
		}
	} else {
		var err error
		if m, err = s.loadFor(ctx, p); err != nil {
			return wire.Attached{}, err
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ended {
		return wire.Attached{}, errConsumerClosed
	}
	b.lastModel++
	b.models[b.lastModel] = m
	m.attached++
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
	if m.forClients = true; m.identity() != p.Digest {
		err := fmt.Errorf("the server finds other weights in %s than this process does: both must see the same files at the same paths, unless %w", quote(m.name), ErrChanged)
		return nil, errors.Join(err, m.Unload(context.WithoutCancel(ctx)))
	}
	return m, nil
}

// leave ends one attachment. The weights stay for the next client, unless nobody ever wanted more than the headers.
func (m *Model) leave() {
	s := m.store
	s.attaching.Lock()
	defer s.attaching.Unlock()
	s.mu.Lock()
	idle := m.policy != nil && !m.policy.EverUsed()
	s.mu.Unlock()
	if m.attached--; m.attached == 0 && m.forClients && idle {
		_ = m.Unload(context.Background()) // Close tries again
	}
}

// acquire returns once the copies have ended, so that no event has to cross processes.
func (b *borrower) acquire(ctx context.Context, p wire.Use) (wire.Granted, error) {
	c, m, names, err := b.resolve(p)
	if err != nil {
		return wire.Granted{}, err
	}
	l := c.TryAcquire(m, names...)
	if l == nil {
		if l, err = c.Acquire(ctx, m, names...); err != nil {
			return wire.Granted{}, err
		}
		err = c.Sync(ctx)
	}
	if err == nil && len(l.groups) != len(names) {
		err = fmt.Errorf("%w: a group is named twice", ErrArgument)
	}
	var granted wire.Granted
	if err == nil {
		for g := range l.each {
			for _, memory := range g.memory {
				granted.Blocks = append(granted.Blocks, b.store.pool.Locate(memory))
			}
		}
		granted.Uploaded, granted.Read = l.Moved()
		granted.Keep, err = b.hold(ctx, p.Lease, l)
	}
	if err != nil {
		return wire.Granted{}, errors.Join(err, l.Release())
	}
	return granted, nil
}

func (b *borrower) export(_ context.Context, p wire.ExportParams) (_ control.WithFiles, err error) {
	b.mu.Lock() // keeps the lease from ending
	defer b.mu.Unlock()
	all := new(Lease)
	for _, id := range p.Leases {
		if b.leases[id] == nil || len(p.Slabs) > control.MaxFiles {
			return control.WithFiles{}, fmt.Errorf("%w: no such lease, or too many slabs", ErrArgument)
		}
		all.groups = append(all.groups, b.leases[id].groups...)
	}
	pool, wanted := b.store.pool, map[uint64]bool{}
	for _, slab := range p.Slabs {
		wanted[slab] = true
	}
	var loans []vram.Loan
	var files []*os.File
	for g := range all.each {
		for _, memory := range g.memory {
			slab := pool.Locate(memory).Slab
			if !wanted[slab] {
				continue
			}
			delete(wanted, slab)
			loan, file, err := pool.Lend(memory)
			if err != nil {
				closeAll(files)
				return control.WithFiles{}, fmt.Errorf("exporting memory: %w", err)
			}
			if loans, files = append(loans, loan), append(files, file); b.slabs[slab] > 0 {
				pool.Returned(slab) // it counts once
			}
			b.slabs[slab] = loan.Size
		}
	}
	return control.WithFiles{Result: loans, Files: files}, nil
}

func closeAll(files []*os.File) {
	for _, f := range files {
		f.Close()
	}
}

func (b *borrower) hint(ctx context.Context, p wire.Use) (any, error) {
	c, m, names, err := b.resolve(p)
	if err != nil {
		return nil, err
	}
	return nil, c.Prefetch(ctx, m, names...)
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
