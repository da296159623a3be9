package server

import (
	"context"
	"sync"

	"github.com/tierstore/tierstore/internal/await"
	"github.com/tierstore/tierstore/internal/roster"
)

// keeper says who decides when a model is unloaded.
type keeper int

const (
	program  keeper = iota // it has the Model, so the server leaves that alone
	operator               // it was loaded ahead of clients
	clients
)

// lending is a model's standing with clients.
type lending struct {
	keeper     keeper
	attached   int
	used       bool // by a client
	superseded bool
	succeeds   string // the name of an earlier version, which leads here once that is gone
}

// shelf is the models that a server holds for its clients. Nothing is locked under its lock.
type shelf struct {
	mu       sync.Mutex
	turns    map[string]chan struct{} // by digest, of the models being loaded, attached or unloaded
	lendings map[*roster.Model]*lending
}

func (sh *shelf) of(m *roster.Model) lending {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	if l := sh.lendings[m]; l != nil {
		return *l
	}
	return lending{}
}

func (sh *shelf) change(m *roster.Model, edit func(*lending)) {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	if sh.lendings[m] == nil {
		sh.lendings[m] = new(lending)
		context.AfterFunc(m.Context(), func() {
			sh.mu.Lock()
			defer sh.mu.Unlock()
			delete(sh.lendings, m)
		})
	}
	edit(sh.lendings[m])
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
		if err := await.Closed(ctx, taken); err != nil {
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
