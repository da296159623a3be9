package tiered

import (
	"context"
	"fmt"

	"github.com/tierstore/tierstore/internal/errs"
)

// Pull brings all of a remote model into the cache folder, behind any acquires,
// and checks the hashes that its origin publishes. For a local model it does
// nothing. progress, if not nil, hears from several goroutines of each further
// stretch of the files, those that were there already included.
func (m *Model) Pull(ctx context.Context, progress func(bytes int64)) error {
	ctx, done, err := m.model.Begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	return m.model.Pull(ctx, progress)
}

// SaveFiles copies into dir those files of a remote model that match a pattern,
// as [path.Match] has them: "config.json", "tokenizer*". They are of the version
// that Load pinned, and pass through the cache folder, so that a second call
// works offline. A pattern need not match anything.
func (m *Model) SaveFiles(ctx context.Context, dir string, patterns ...string) error {
	ctx, done, err := m.model.Begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	if m.model.Remote == nil {
		return fmt.Errorf("%w: %s was not loaded from a URL; read its files where they are", ErrArgument, errs.Quote(m.Name()))
	}
	return m.model.SaveFiles(ctx, dir, patterns)
}
