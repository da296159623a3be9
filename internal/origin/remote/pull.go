package remote

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/nvme"
)

// parallelChecks is how many files are hashed at once.
const parallelChecks = 4

// Pull brings all of the model into the cache folder, behind any reads, and
// checks the published hashes. Several goroutines tell progress of further
// bytes, those that were there already included, up to the files' total size.
//
// After a failure it lets the pieces on their way arrive, so that a second call inherits no error of the first.
func (m *Model) Pull(ctx context.Context, progress func(bytes int64)) error {
	if err := m.checkRoom(ctx, m.Files); err != nil {
		return err
	}
	const rounds = 3
	for range rounds {
		if err := m.pullMissing(ctx, progress); err != nil {
			return err
		}
		if m.isWhole(ctx) { // unless the folder was deleted meanwhile
			m.saveListing(ctx)
			return nil
		}
		progress = func(int64) {} // it has heard of every byte
	}
	m.opts.Logger.Warn("the cache folder keeps losing what was pulled, and that is fetched again when it is read", "folder", m.cache.Dir())
	return nil
}

// PullAll pulls models of one cache folder, which has to hold them together. The first names them in a refusal.
func PullAll(ctx context.Context, models []*Model, progress func(bytes int64)) error {
	var files []*File
	for _, m := range models {
		files = append(files, m.Files...)
	}
	if err := models[0].checkRoom(ctx, files); err != nil {
		return err
	}
	for _, m := range models {
		if err := m.Pull(ctx, progress); err != nil {
			return err
		}
	}
	return nil
}

// isWhole reports whether every piece is on this machine.
func (m *Model) isWhole(ctx context.Context) bool {
	return !slices.ContainsFunc(m.Files, func(f *File) bool { return len(f.survey(ctx, func(int64) {})) > 0 })
}

func (m *Model) pullMissing(caller context.Context, progress func(bytes int64)) error {
	all, ctx := errgroup.WithContext(caller)
	checks, fetches := make(chan struct{}, parallelChecks), make(chan struct{}, maxRequests+maxRequests/4)
	for _, f := range m.Files {
		missing := f.survey(ctx, progress)
		if f.needsCheck(ctx) && take(ctx, checks) {
			all.Go(func() error { // the hash follows the pieces as they arrive
				defer func() { <-checks }()
				return f.check(ctx, func(_ context.Context, piece int, use func(*nvme.Entry) error) error {
					return f.usePulled(caller, piece, use)
				})
			})
		}
		for _, piece := range missing {
			if !take(ctx, fetches) {
				break
			}
			flight := f.fetch(piece, false) // here, so that flights start in the file's order
			all.Go(func() error {
				defer func() { <-fetches }()
				err := flight.wait(caller)
				if err == nil {
					progress(f.pieceLen(piece))
				}
				return err
			})
		}
	}
	stopped := context.Cause(ctx) // Wait ends the context in any case
	return cmp.Or(all.Wait(), stopped)
}

// take waits for a free slot, and reports whether there is still reason to use it.
func take(ctx context.Context, slots chan<- struct{}) bool {
	select {
	case slots <- struct{}{}:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// survey returns the pieces that must be fetched, and tells progress of the others.
func (f *File) survey(ctx context.Context, progress func(bytes int64)) (missing []int) {
	for piece := range f.pieces {
		if f.kept != nil || f.useCached(ctx, piece, func(*nvme.Entry) error { return nil }) == nil {
			progress(f.pieceLen(piece))
		} else {
			missing = append(missing, piece)
		}
	}
	return missing
}

func (f *File) usePulled(ctx context.Context, piece int, use func(*nvme.Entry) error) error {
	if err := f.useCached(ctx, piece, use); !isMiss(err) {
		return err
	}
	return f.useFetched(ctx, piece, false, use)
}

// checkRoom refuses a pull whose last pieces would evict its first.
func (m *Model) checkRoom(ctx context.Context, files []*File) error {
	const perEntry = 16 << 10 // more than its header and checksums take
	var need float64          // which no listing can overflow
	for _, f := range files {
		if f.kept == nil {
			need += float64(f.Size()) + float64(f.pieces+2)*perEntry
		}
	}
	folder, err := m.cache.List(ctx)
	if err != nil || need <= float64(folder.Limit) {
		return err
	}
	return fmt.Errorf("%w: %s needs %s, but %s may hold %s; raise the cache-size option, free some of the disk, or use the model without pulling it",
		nvme.ErrCacheFull, m.Name, size.FormatUp(int64(min(need, 1<<62))), folder.Dir, size.Format(folder.Limit))
}
