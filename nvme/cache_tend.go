package nvme

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// Listing is what a cache folder holds.
type Listing struct {
	Dir        string      `json:"dir"`
	Limit      int64       `json:"limit_bytes"`
	Bytes      int64       `json:"bytes"` // of entries and drafts
	DraftBytes int64       `json:"draft_bytes"`
	Entries    []EntryInfo `json:"entries"` // the most recently used first
}

// EntryInfo describes an entry. Its kind and key may hold anything, terminal escapes included.
type EntryInfo struct {
	Path     string    `json:"path"`
	Kind     string    `json:"kind"`
	Key      string    `json:"key"`
	Bytes    int64     `json:"bytes"` // that it takes of the limit
	LastUsed time.Time `json:"last_used"`
	InUse    bool      `json:"in_use"`
	Problem  string    `json:"problem,omitempty"` // why its header is of no use
}

// List reads the entries' headers. It changes nothing, not even their last use.
func (c *Cache) List(ctx context.Context) (*Listing, error) {
	entries, drafts, err := c.scan()
	if err != nil {
		return nil, fmt.Errorf("listing the cache folder: %w; %s", err, chooseFolder)
	}
	list := &Listing{Dir: c.Dir(), DraftBytes: totalCost(drafts), Entries: []EntryInfo{}}
	for _, f := range slices.Backward(entries) {
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		info := EntryInfo{Path: f.path, Bytes: f.cost, LastUsed: time.Unix(0, f.lastUsed)}
		switch err := c.describe(&info); {
		case absent(err):
			continue
		case err != nil:
			info.Problem = err.Error()
		}
		list.Entries, list.Bytes = append(list.Entries, info), list.Bytes+f.cost
	}
	list.Bytes += list.DraftBytes
	list.Limit, err = c.limit(list.Bytes)
	return list, err
}

func (c *Cache) describe(info *EntryInfo) error {
	file, err := open(kernelOfEntry(info.Path), info.Path, Buffered, c.counters)
	if err != nil {
		return err
	}
	defer file.Close()
	info.InUse = !ifIdle(info.Path, func(*os.File) bool { return true })
	h, err := readHeader(file, info.Path, file.Size())
	if isDamage(err) {
		return fmt.Errorf("%w %s: %w; `tierctl cache verify` removes it", ErrDamaged, info.Path, err)
	} else if err != nil {
		return err
	}
	info.Kind, info.Key = h.kind, h.key
	return nil
}

// Verify checks every byte of a listed entry, which does not count as a use. A
// damaged one is removed, and is an [ErrDamaged]. Several goroutines tell
// progress how many more bytes have been read.
func (c *Cache) Verify(ctx context.Context, info EntryInfo, progress func(bytes int64)) error {
	if name := filepath.Base(info.Path); info.Path != c.path(name) || !entryPattern.MatchString(name) {
		return fmt.Errorf("%w in %s: %s", ErrNoEntry, c.Dir(), info.Path)
	}
	e, err := c.openEntry(ctx, info.Path)
	if err != nil {
		return err
	}
	return errors.Join(e.verify(ctx, progress), e.Close())
}

// Pruned is what Prune removed.
type Pruned struct {
	Entries int   `json:"removed_entries"`
	Drafts  int   `json:"removed_drafts"`
	Bytes   int64 `json:"freed_bytes"`
}

// Prune removes the drafts of writers that died, and then entries, the least
// recently used first, until keep bytes are left. Entries in use stay, as do those of a newer format.
func (c *Cache) Prune(ctx context.Context, keep int64) (p Pruned, err error) {
	if entries, drafts, err := c.scan(); err == nil && len(entries)+len(drafts) == 0 {
		return p, nil // no reason to make the folder
	}
	err = c.withLedger(ctx, func(l *ledger) error {
		if err := l.recount(); err != nil {
			return err
		}
		before := l.used
		p.Drafts = l.sweep()
		p.Entries = l.evictTo(keep)
		p.Bytes = before - l.used
		return nil
	})
	return p, err
}
