package tiered

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/stats"
)

// keeper says who decides when a model is unloaded.
type keeper int

const (
	program  keeper = iota // it has the Model, so the store leaves that alone
	operator               // it was loaded ahead of clients
	clients
)

// shelf is the models that a store holds for its clients.
type shelf struct {
	mu    sync.Mutex               // guards each model's lending; before Store.mu
	turns map[string]chan struct{} // by digest, of the models being loaded, attached or unloaded
}

// lending is a model's standing with clients.
type lending struct {
	keeper     keeper
	attached   int
	used       bool // by a client
	superseded bool
}

// takeTurn waits for the turn of one model, and so holds up no client of another.
func (sh *shelf) takeTurn(ctx context.Context, digest string) (done func(), err error) {
	for {
		sh.mu.Lock()
		taken := sh.turns[digest]
		if taken == nil {
			break
		}
		sh.mu.Unlock()
		if err := awaitClosed(ctx, taken); err != nil {
			return nil, err
		}
	}
	defer sh.mu.Unlock()
	turn := make(chan struct{})
	sh.turns[digest] = turn
	return func() {
		sh.mu.Lock()
		defer sh.mu.Unlock()
		delete(sh.turns, digest)
		close(turn)
	}, nil
}

// supersede marks the models that no client can ask for now that latest has been.
func (s *Store) supersede(latest *Model) {
	for _, m := range s.loadedModels() {
		gone := m != latest && (m.source.replacedBy(latest.source) || m.source.deleted())
		s.shelf.mu.Lock()
		m.lending.superseded = gone || m.lending.superseded && m != latest
		s.shelf.mu.Unlock()
		if gone {
			s.borrowers.running.Go(m.tidy)
		}
	}
}

// replacedBy reports whether other was opened by the same names and has other files.
func (src *source) replacedBy(other *source) bool {
	if src.path != other.path || src.alone != other.alone {
		return false
	}
	return !src.sameCheckpoint(other) || slices.Equal(src.keys, other.keys) && src.version() != other.version()
}

// sameCheckpoint leaves out the published weights that have joined either.
func (src *source) sameCheckpoint(other *source) bool {
	return slices.EqualFunc(src.files[:len(src.files)-len(src.keys)], other.files[:len(other.files)-len(other.keys)],
		func(a, b sourceFile) bool { return a.Version() == b.Version() })
}

func (src *source) deleted() bool {
	if src.path == "" || src.remote != nil {
		return false
	}
	_, err := os.Stat(src.path)
	return errors.Is(err, fs.ErrNotExist)
}

// tidy unloads a model that no client has, if it is superseded or nobody ever wanted more than its headers.
// Any other stays for the next client.
func (m *Model) tidy() {
	s := m.store
	done, err := s.shelf.takeTurn(s.ctx, m.identity())
	if err != nil {
		return
	}
	defer done()
	s.shelf.mu.Lock()
	l := m.lending
	s.shelf.mu.Unlock()
	s.mu.Lock()
	idle := m.policy != nil && !m.policy.EverUsed()
	s.mu.Unlock()
	if l.attached > 0 || l.keeper == program {
		return
	}
	if l.superseded || l.keeper == clients && idle {
		if m.Unload(context.Background()) == nil && !idle { // else Close tries again
			s.opts.Logger.Info("unloaded, since its files were replaced", "model", text.Safe(m.name))
		}
		return
	}
	s.dropSecondCopies(s.ctx)
}

// noteUse is for before a client makes the model take memory.
func (m *Model) noteUse(ctx context.Context) {
	s := m.store
	s.shelf.mu.Lock()
	first := !m.lending.used
	m.lending.used = true
	s.shelf.mu.Unlock()
	if first {
		s.dropSecondCopies(ctx)
	}
}

// dropSecondCopies frees what was warmed or pinned ahead of clients that turn out to use the same files in other groups.
func (s *Store) dropSecondCopies(ctx context.Context) {
	models, heirs := s.loadedModels(), map[*Model]*Model{}
	s.shelf.mu.Lock()
	for _, spare := range models {
		if l := spare.lending; l.keeper != operator || l.used && l.attached > 0 || spare.source.path == "" {
			continue
		}
		for _, m := range models {
			if m != spare && m.lending.used && m.lending.attached > 0 && m.source.sameCheckpoint(spare.source) {
				heirs[spare] = m
			}
		}
	}
	s.shelf.mu.Unlock()
	for spare, heir := range heirs {
		if err := spare.makeWayFor(ctx, heir); err != nil && !errors.Is(err, ErrClosed) {
			s.opts.Logger.Warn("a model is held twice", "model", text.Safe(spare.name), "cause", err)
		}
	}
}

// makeWayFor passes on the model's priority, and its pin if that covers it all.
func (m *Model) makeWayFor(ctx context.Context, heir *Model) error {
	s, was := m.store, m.status()
	if was.Priority != 0 && heir.status().Priority == 0 {
		if err := heir.SetPriority(was.Priority); err != nil {
			return err
		}
	}
	if err := errors.Join(m.Unpin(), m.Sleep(ctx, stats.NVMe)); err != nil {
		return err
	}
	if !slices.ContainsFunc(was.Groups, func(g GroupStatus) bool { return !g.Pinned }) {
		s.borrowers.running.Go(func() { // a pin may wait for the very client that is being served
			if err := heir.Pin(s.ctx); err != nil && !errors.Is(err, ErrClosed) {
				s.opts.Logger.Warn("a pin was not passed on", "model", text.Safe(heir.name), "cause", err)
			}
		})
	}
	return nil
}
