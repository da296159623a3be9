package bench

import (
	"context"
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/origin"
)

// needFiles are the benchmarks that put a checkpoint's own files in the page cache, or take them out.
var needFiles = []string{"warm", "packed", "cold"}

func (s *suite) canRun(name string) bool {
	return !origin.IsURL(s.Path) || !slices.Contains(needFiles, name)
}

// pull fetches a remote model beforehand, so that no figure includes the network.
func (s *suite) pull(ctx context.Context) error {
	if !origin.IsURL(s.Path) {
		return nil
	}
	for _, name := range s.Only {
		if !s.canRun(name) {
			return fmt.Errorf("the benchmark %s needs local files; download the model, and give its folder", name)
		}
	}
	return s.withEngine(ctx, s.roomy(), s.roomy(), func(e *engine) error { return e.model.Pull(ctx, nil) })
}
