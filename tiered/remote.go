package tiered

import (
	"context"
	"fmt"
	"path"
	"slices"
)

// Pull brings all of a remote model into the cache folder, behind any acquires,
// and checks the hashes that its origin publishes. For a local model it does
// nothing. progress, if not nil, hears from several goroutines of each further
// stretch of the files, those that were there already included.
func (m *Model) Pull(ctx context.Context, progress func(bytes int64)) error {
	ctx, done, err := m.begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	if m.source.remote == nil {
		return nil
	}
	if progress == nil {
		progress = func(int64) {}
	}
	return m.source.remote.Pull(ctx, progress)
}

// SaveFiles copies into dir those files of a remote model that match a pattern,
// as [path.Match] has them: "config.json", "tokenizer*". They are of the version
// that Load pinned, and pass through the cache folder, so that a second call
// works offline. A pattern need not match anything.
func (m *Model) SaveFiles(ctx context.Context, dir string, patterns ...string) error {
	ctx, done, err := m.begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	if m.source.remote == nil {
		return fmt.Errorf("%w: %s was not loaded from a URL; read its files where they are", ErrArgument, quote(m.Name()))
	}
	if dir == "" || len(patterns) == 0 {
		return fmt.Errorf(`%w: give a folder, and a pattern such as "*.json"`, ErrArgument)
	}
	for _, pattern := range patterns {
		if _, err := path.Match(pattern, ""); err != nil {
			return fmt.Errorf("%w: the pattern %s has an open bracket or escape", ErrArgument, quote(pattern))
		}
	}
	return m.source.remote.Save(ctx, dir, func(name string) bool {
		return slices.ContainsFunc(patterns, func(pattern string) bool {
			matches, _ := path.Match(pattern, name)
			return matches
		})
	})
}
