// Package diskfault lets a test fail the disk tier's system calls from any layer above it.
//
// Reads of checkpoints and cache entries make the calls open, fstat, fstatfs,
// mmap, populate, cachestat, mincore, pread and direct. The cache folder adds
// statfs, list, lstat, mkdir, access, create, lock, flock, truncate, allocate,
// read, write, sync, rename and remove.
package diskfault

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

type rule struct {
	root  string
	fault func(call string) error
}

var (
	changing sync.Mutex
	rules    atomic.Pointer[[]*rule]
)

// Inject calls fault, from any goroutine, before each call on root or a path
// under it, until stop. If it returns an error, the call fails with that and is not made.
func Inject(root string, fault func(call string) error) (stop func()) {
	r := &rule{root, fault}
	change(func(all []*rule) []*rule { return append(all, r) })
	return func() {
		change(func(all []*rule) []*rule { return slices.DeleteFunc(all, func(o *rule) bool { return o == r }) })
	}
}

func change(edit func([]*rule) []*rule) {
	changing.Lock()
	defer changing.Unlock()
	var all []*rule
	if old := rules.Load(); old != nil {
		all = slices.Clone(*old)
	}
	all = edit(all)
	rules.Store(&all)
}

// Check returns the error that a call on path is to fail with. Outside tests it costs one load.
func Check(call, path string) error {
	all := rules.Load()
	if all == nil {
		return nil
	}
	for _, r := range *all {
		if rest, under := strings.CutPrefix(path, r.root); under && (rest == "" || rest[0] == '/') {
			if err := r.fault(call); err != nil {
				return err
			}
		}
	}
	return nil
}
