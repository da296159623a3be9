package server

import (
	"context"
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/engine"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/vram"
)

// addLending routes each message about leases to its connection's borrower.
func (s *Server) addLending(service *control.Service) {
	for _, d := range s.roster.Backends {
		d.(*engine.Engine).OnRecall(func(slab uint64) {
			for _, b := range s.borrowers.list() {
				if b.engine == d {
					b.recall(wire.Recalled{Slabs: []uint64{slab}})
				}
			}
		})
	}
	service.Methods[wire.Borrow] = s.borrow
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

var errNotBorrowing = fmt.Errorf("%w: %s must come first", errs.ErrArgument, wire.Borrow)

func lendingMethod[P, R any](do func(*borrower, context.Context, P) (R, error)) control.Method {
	return control.Handle(func(ctx context.Context, c *control.Session, params P) (result R, err error) {
		b := sessionOf(c).borrower.Load()
		if b == nil {
			return result, errNotBorrowing
		}
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		defer context.AfterFunc(b.ctx, func() { cancel(errs.ErrStoreClosed) })()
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

func (s *Server) borrow(_ context.Context, c *control.Session, m *control.Message) (any, error) {
	var wanted wire.BorrowParams
	if err := m.Decode(&wanted); err != nil {
		return nil, err
	}
	devices := s.roster.Backends
	i := slices.IndexFunc(devices, func(d backend.Backend) bool { return wanted.Matches(s.lender(d)) })
	if i < 0 {
		return nil, fmt.Errorf("%s: %w: the server has %s, as it numbers them; add this one to its --device", errs.Quote(wanted.Device), vram.ErrNoDevice, devices)
	}
	leave, err := s.roster.Enter(devices[i : i+1])
	if err != nil {
		return nil, err
	}
	defer leave()
	files, b := m.TakeFiles(), s.newBorrower(c, devices[i].(*engine.Engine))
	if len(files) != 1 || !sessionOf(c).borrower.CompareAndSwap(nil, b) {
		control.CloseAll(files)
		b.end()
		return nil, fmt.Errorf("%w: %s comes once, with the reading end of a pipe", errs.ErrArgument, wire.Borrow)
	}
	b.start(files[0])
	return s.lender(b.engine), nil
}

func (s *Server) lender(d backend.Backend) wire.Lender {
	info := d.Device().Info()
	l := wire.Lender{
		Device: info.Name, UUID: info.UUID, Granule: info.Granule,
		CacheDir: s.roster.Cache.Dir(), CacheSize: s.CacheSize, Scratch: d.Scratch(), Quota: s.Quota,
	}
	if settings.IsSim(l.Device) { // older clients know no numbered one
		l.Device = "sim"
	}
	if l.Device != d.Name() {
		l.Name = d.Name()
	}
	return l
}
