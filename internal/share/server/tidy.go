package server

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/engine"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/roster"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/stats"
)

// HandOver leaves a model that was loaded ahead of clients to the server.
func (s *Server) HandOver(m *roster.Model) {
	s.shelf.change(m, func(l *lending) { l.keeper = operator })
	s.supersede(m)
}

// supersede marks the models that no client can ask for now that latest has been.
func (s *Server) supersede(latest *roster.Model) {
	for _, m := range s.roster.Models() {
		replaced := m != latest && m.ReplacedBy(latest.Source)
		gone := replaced || m != latest && m.Deleted()
		s.shelf.change(m, func(l *lending) { l.superseded = gone || l.superseded && m != latest })
		if name := cmp.Or(s.shelf.of(m).succeeds, m.Name); replaced {
			s.shelf.change(latest, func(l *lending) { l.succeeds = cmp.Or(l.succeeds, name) })
		}
		if gone {
			s.borrowers.running.Go(func() { s.tidy(m) })
		}
	}
}

// tidy unloads a model that no client has, if it is superseded or nobody ever wanted more than its headers.
// Any other stays for the next client.
func (s *Server) tidy(m *roster.Model) {
	ctx := s.roster.Context()
	done, err := s.shelf.takeTurn(ctx, m.Digest())
	if err != nil {
		return
	}
	defer done()
	l := s.shelf.of(m)
	if l.attached > 0 || l.keeper == program {
		return
	}
	idle := !slices.ContainsFunc(m.Placements, func(p backend.Placement) bool { return p.(*engine.Placement).EverUsed() })
	if l.superseded || l.keeper == clients && idle {
		if m.Unload(context.Background()) == nil && !idle { // else Close tries again
			s.Logger.Info("unloaded, since its files were replaced", "model", text.Safe(m.Name))
		}
		return
	}
	s.dropSecondCopies(ctx)
}

// noteUse is for before a client makes the model take memory.
func (s *Server) noteUse(ctx context.Context, m *roster.Model) {
	var first bool
	if s.shelf.change(m, func(l *lending) { first, l.used = !l.used, true }); first {
		s.dropSecondCopies(ctx)
	}
}

// dropSecondCopies frees what was warmed or pinned ahead of clients that turn out to use the same files in other groups.
func (s *Server) dropSecondCopies(ctx context.Context) {
	models := s.roster.Models()
	inUse := func(m *roster.Model) bool {
		l := s.shelf.of(m)
		return l.used && l.attached > 0
	}
	for _, spare := range models {
		if s.shelf.of(spare).keeper != operator || inUse(spare) || spare.Path == "" {
			continue
		}
		i := slices.IndexFunc(models, func(m *roster.Model) bool { return m != spare && inUse(m) && m.SameCheckpoint(spare.Source) })
		if i < 0 {
			continue
		}
		if err := s.makeWay(ctx, spare, models[i]); err != nil && !errors.Is(err, errs.ErrClosed) {
			s.Logger.Warn("a model is held twice", "model", text.Safe(spare.Name), "cause", err)
		}
	}
}

// makeWay passes on a spare's priority, and its pin if that covers it all.
func (s *Server) makeWay(ctx context.Context, spare, heir *roster.Model) error {
	was := statusOf(spare)
	if was.Priority != 0 && statusOf(heir).Priority == 0 {
		if err := heir.Placements.SetPriority(was.Priority); err != nil {
			return err
		}
	}
	if err := errors.Join(spare.Placements.Unpin(nil), spare.Placements.Sleep(ctx, stats.NVMe)); err != nil {
		return err
	}
	if !slices.ContainsFunc(was.Groups, func(g backend.GroupStatus) bool { return !g.Pinned }) {
		s.borrowers.running.Go(func() { // a pin may wait for the very client that is being served
			if err := heir.Placements.Pin(s.roster.Context(), nil); err != nil && !errors.Is(err, errs.ErrClosed) {
				s.Logger.Warn("a pin was not passed on", "model", text.Safe(heir.Name), "cause", err)
			}
		})
	}
	return nil
}
