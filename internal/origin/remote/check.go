package remote

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/nvme"
)

// see notes that a piece is in the cache folder. It must be what it was before any eviction.
func (f *File) see(piece int, entry *nvme.Entry) error {
	f.mu.Lock()
	before, known := f.seen[piece]
	if !known {
		f.seen[piece] = entry.Version()
	}
	f.mu.Unlock()
	if known && before != entry.Version() {
		return f.condemn(fmt.Errorf("%w: the bytes at %d differ from those it sent before; load the model again", origin.ErrChanged, pieceStart(piece)))
	}
	return nil
}

// condemn drops the file's pieces, and fails all further reads.
func (f *File) condemn(cause error) error {
	err := failure{f.Name(), cause}
	f.model.opts.Counters.OriginErrors.Inc()
	f.mu.Lock()
	f.wrong = err
	f.mu.Unlock()
	for piece := range f.pieces {
		if entry, err := f.model.cache.Open(context.Background(), pieceKind, f.pieceKey(piece)); err == nil {
			_ = entry.Remove() // one that stays fails the next check too
			entry.Close()
		}
	}
	return err
}

// checkedKey names the very bytes at hand, so that a check of others vouches for nothing.
func (f *File) checkedKey() string {
	if f.kept != nil {
		return f.key + " " + f.kept.Version()
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	sum := xxh3.New()
	for piece := range f.pieces {
		fmt.Fprintln(sum, f.seen[piece])
	}
	return fmt.Sprintf("%s %x", f.key, sum.Sum128().Bytes())
}

func (f *File) needsCheck(ctx context.Context) bool {
	if f.object.SHA256 == "" {
		return false
	}
	_, checked := f.model.recall(ctx, checkedKind, f.checkedKey())
	return !checked
}

// checkOnce keeps the outcome of checkCached, unless that failed to read: the next call may fare better.
func (f *File) checkOnce() error {
	if f.settled.Load() {
		return f.verdict
	}
	f.checking.Lock()
	defer f.checking.Unlock()
	if !f.settled.Load() {
		if f.verdict = f.checkCached(); f.verdict == nil || errors.Is(f.verdict, ErrOrigin) {
			f.settled.Store(true)
		}
	}
	return f.verdict
}

// checkCached checks the file if all of it is on this machine.
func (f *File) checkCached() error {
	if !f.needsCheck(f.ctx) {
		return nil
	}
	if err := f.check(f.ctx, f.useCached); !isMiss(err) {
		return err
	}
	return nil
}

// check compares the file with its published hash, and remembers a match. It gets pieces through with.
func (f *File) check(ctx context.Context, with func(context.Context, int, func(*nvme.Entry) error) error) error {
	hash, buf := sha256.New(), make([]byte, min(pieceSize, f.Size()))
	for piece := range f.pieces {
		dst := buf[:f.pieceLen(piece)]
		err := context.Cause(ctx)
		if err == nil && f.kept != nil {
			err = f.kept.Read(nvme.Span{Dst: dst, Off: pieceStart(piece)})
		} else if err == nil {
			err = with(ctx, piece, func(e *nvme.Entry) error { return e.Read(nvme.Span{Dst: dst}) })
		}
		if err != nil {
			return err
		}
		hash.Write(dst)
	}
	switch got := hex.EncodeToString(hash.Sum(nil)); {
	case strings.EqualFold(got, f.object.SHA256):
		f.model.remember(ctx, checkedKind, f.checkedKey(), []byte(got))
		return nil
	case f.kept != nil:
		return failure{f.Name(), fmt.Errorf("its copy at %s does not have the published SHA-256; delete that, and load the model again", f.kept.Name())}
	default:
		return f.condemn(fmt.Errorf("its SHA-256 is %s, but the origin publishes %.64s; what was fetched has been dropped, "+
			"so load the model again, and if this recurs suspect a proxy or the origin", got, f.object.SHA256))
	}
}
