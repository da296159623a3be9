package kernel

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
)

const (
	artifactKind = "kernel"

	// patience bounds each wait for another process, which may have been stopped while it held a lock.
	patience = 10 * time.Second
)

// folder keeps compiled code between processes. Its failures are counted, and fail no caller.
type folder struct {
	cache   *nvme.Cache
	account *stats.KernelCache
}

var errAbsent = errors.New("no artifact has this key")

// obtain loads the artifact of key with use. If there is no good one it
// compiles one, while other processes wait, and stores it once it has loaded.
func (f folder) obtain(ctx context.Context, key string, use func([]byte) (module, error), compile func() ([]byte, error)) (module, error) {
	waiting, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	m, err := f.restore(waiting, key, use)
	if errors.Is(err, errAbsent) {
		if unlock, lockErr := f.cache.Lock(waiting, artifactKind, key); lockErr == nil {
			defer unlock()
			m, err = f.restore(waiting, key, use)
		}
	}
	switch {
	case err == nil:
		f.account.PersistentHits.Inc()
		return m, nil
	case ctx.Err() != nil:
		return module{}, errClosed
	case !rejected(err):
		return module{}, err
	case !errors.Is(err, errAbsent):
		f.account.PersistentErrors.Inc()
	}

	code, err := compile()
	if err != nil {
		return module{}, err
	}
	if m, err = use(code); err == nil && f.store(ctx, key, code) != nil {
		f.account.PersistentErrors.Inc()
	}
	return m, err
}

// restore loads an artifact, and removes one that the device rejects. The cache removes a damaged one itself.
func (f folder) restore(ctx context.Context, key string, use func([]byte) (module, error)) (module, error) {
	entry, err := f.cache.Open(ctx, artifactKind, key)
	if errors.Is(err, nvme.ErrNoEntry) && !errors.Is(err, nvme.ErrDamaged) {
		return module{}, errAbsent
	} else if err != nil {
		return module{}, err
	}
	defer entry.Close()
	if entry.Size() == 0 || entry.Size() > hardLimit {
		return module{}, errors.Join(fmt.Errorf("no kernel has %d bytes", entry.Size()), entry.Remove())
	}
	code := make([]byte, entry.Size())
	if _, err := entry.ReadAt(code, 0); err != nil {
		return module{}, err
	}
	m, err := use(code)
	if rejected(err) {
		err = errors.Join(err, entry.Remove())
	}
	return m, err
}

// store outlasts a close, so that the shortest process still leaves its work to the next.
func (f folder) store(ctx context.Context, key string, code []byte) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
	defer cancel()
	draft, err := f.cache.Create(ctx, artifactKind, key, int64(len(code)))
	if err != nil {
		return err
	}
	defer draft.Close()
	if _, err := draft.WriteAt(code, 0); err != nil {
		return err
	}
	entry, err := draft.Commit(ctx, int64(len(code)))
	if err != nil {
		return err
	}
	return entry.Close()
}
