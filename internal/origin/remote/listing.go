package remote

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"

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
}

// list asks the origin. Only if that is down, not if it refuses, does an earlier answer stand in.
func (m *Model) list(ctx context.Context, url string) (_ listing, warnings []string, err error) {
	key := url + " at " + m.origin.Identity()
	saved, _ := m.recall(ctx, listingKind, key)
	var earlier, fresh listing
	if keeper, ok := m.origin.(origin.Keeper); json.Unmarshal(saved, &earlier) != nil && ok {
		earlier.Objects, earlier.File = keeper.ListKept()
	}
	known := len(earlier.Objects) > 0
	fresh.Objects, fresh.File, err = m.retrier.List(ctx, known)
	switch {
	case known && errors.Is(err, origin.ErrUnreachable):
		return earlier, []string{text.Safe(fmt.Sprintf("using %s as it was last seen, since %v", url, err))}, nil
	case err != nil:
		return fresh, nil, err
	}
	if data, _ := json.Marshal(fresh); !bytes.Equal(data, saved) { // strings and integers cannot fail
		m.remember(ctx, listingKind, key, data)
	}
	return fresh, nil, nil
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
