package remote

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/text"
)

// Kinds of cache entry.
const (
	listingKind = "listing"
	pieceKind   = "piece"
	checkedKind = "checked" // says that a file had its published hash
)

// listing is what an origin said of a URL.
type listing struct {
	Objects []origin.Object `json:"objects"`
	File    string          `json:"file,omitempty"`
	Seen    time.Time       `json:"seen,omitzero"` // when it first said so
}

// list asks the origin. Only if that is down, not if it refuses, does an earlier answer stand in.
func (m *Model) list(ctx context.Context, url string) (_ listing, warnings []string, err error) {
	key := url + " at " + m.origin.Identity()
	var saved, kept listing
	if data, ok := m.recall(ctx, listingKind, key); ok && json.Unmarshal(data, &saved) != nil {
		saved = listing{}
	}
	if keeper, ok := m.origin.(origin.Keeper); ok {
		kept.Objects, kept.File, kept.Seen = keeper.ListKept()
	}
	known, fresh := len(saved.Objects)+len(kept.Objects) > 0, listing{Seen: time.Now()}
	fresh.Objects, fresh.File, err = m.retrier.List(ctx, known)
	switch {
	case known && errors.Is(err, origin.ErrUnreachable):
		return m.standIn(ctx, url, saved, kept), []string{text.Safe(fmt.Sprintf("using %s as it was last seen, since %v", url, err))}, nil
	case err != nil:
		return fresh, nil, err
	case fresh.File == saved.File && slices.Equal(fresh.Objects, saved.Objects) && !kept.Seen.After(saved.Seen):
		fresh = saved
	}
	data, _ := json.Marshal(fresh) // strings, integers and the present time cannot fail
	m.saveListing = func(ctx context.Context) {
		if had, _ := m.recall(ctx, listingKind, key); !bytes.Equal(had, data) {
			m.remember(ctx, listingKind, key, data)
		}
	}
	m.saveListing(ctx)
	return fresh, nil, nil
}

// standIn chooses between our own last listing and what the origin's client
// keeps: the one whose model is all on this machine, or the later if both are.
func (m *Model) standIn(ctx context.Context, url string, saved, kept listing) listing {
	switch {
	case len(saved.Objects) == 0:
		return kept
	case len(kept.Objects) == 0, kept.Objects[0].Version == saved.Objects[0].Version, !m.isAtHand(ctx, url, kept):
		return saved
	case kept.Seen.After(saved.Seen), !m.isAtHand(ctx, url, saved):
		return kept
	}
	return saved
}

// isAtHand reports whether all of a listing's model can be read without the origin.
func (m *Model) isAtHand(ctx context.Context, url string, list listing) bool {
	trial := &Model{opts: m.opts, origin: m.origin, cache: m.cache, ctx: ctx, cachedOnly: true}
	whole := trial.readHeaders(ctx, trial.adopt(url, list)) == nil && trial.isWhole(ctx)
	_ = trial.Close() // only read from
	return whole
}

// recall returns the payload of a small entry.
func (m *Model) recall(ctx context.Context, kind, key string) ([]byte, bool) {
	entry, err := m.cache.Open(ctx, kind, key)
	if err != nil {
		return nil, false
	}
	defer entry.Close()
	data := make([]byte, entry.Size())
	if _, err := entry.ReadAt(data, 0); err != nil {
		return nil, false
	}
	return data, true
}

// remember writes a small entry if it can. A folder that cannot take it is reported for the pieces.
func (m *Model) remember(ctx context.Context, kind, key string, data []byte) {
	draft, err := m.cache.Create(ctx, kind, key, int64(len(data)))
	if err != nil {
		return
	}
	defer draft.Close()
	_, _ = draft.WriteAt(data, 0) // Commit refuses what is incomplete
	if entry, err := draft.Commit(ctx, int64(len(data))); err == nil {
		entry.Close()
	}
}
