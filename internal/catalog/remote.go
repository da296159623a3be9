package catalog

import (
	"context"
	"fmt"
	"path"
	"slices"

	"github.com/tierstore/tierstore/internal/errs"
)

// Pull brings all of a remote source into the cache folder. For a local one it does nothing.
func (src *Source) Pull(ctx context.Context, progress func(bytes int64)) error {
	if src.Remote == nil {
		return nil
	}
	if progress == nil {
		progress = func(int64) {}
	}
	return src.Remote.Pull(ctx, progress)
}

// SaveFiles copies into dir those files of a remote source that match a pattern.
func (src *Source) SaveFiles(ctx context.Context, dir string, patterns []string) error {
	if dir == "" || len(patterns) == 0 {
		return fmt.Errorf(`%w: give a folder, and a pattern such as "*.json"`, errs.ErrArgument)
	}
	for _, pattern := range patterns {
		if _, err := path.Match(pattern, ""); err != nil {
			return fmt.Errorf("%w: the pattern %s has an open bracket or escape", errs.ErrArgument, errs.Quote(pattern))
		}
	}
	return src.Remote.Save(ctx, dir, func(name string) bool {
		return slices.ContainsFunc(patterns, func(pattern string) bool {
			matches, _ := path.Match(pattern, name)
			return matches
		})
	})
}
