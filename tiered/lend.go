package tiered

import (
	"context"
	"fmt"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
)

// The lend files are the server's half of leases across processes, and the client
// files the other half. This one routes each message to its connection's borrower.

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
		control.CloseAll(files)
		return nil, fmt.Errorf("%w: %s comes once, with the reading end of a pipe", ErrArgument, wire.Borrow)
	}
	b.start(files[0])
	info := s.dev.Info()
	return wire.Lender{
		Device: info.Name, UUID: info.UUID, Granule: info.Granule,
		CacheDir: s.cache.Dir(), CacheSize: s.opts.CacheSize, Scratch: s.decodeScratch,
	}, nil
}
