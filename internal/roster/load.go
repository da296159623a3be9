package roster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/await"
	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/vram"
)

// Request is what a caller says of a model that it loads.
type Request struct {
	backend.Request
	On     backend.Set // the devices that are to have it
	Groups []catalog.Group
	With   []string
	Alone  bool
	// Own says that this process both holds the model and leases it, so that it may have wide blocks.
	Own bool
}

// room returns the least that the devices have for blocks, or zero where wide ones are of no use.
func (req Request) room(ctx context.Context) int64 {
	if !req.Own || req.On[0].Device().Info().Host {
		return 0
	}
	rooms := make([]int64, len(req.On))
	for i, b := range req.On {
		budget, _ := b.Budget(ctx) // an engine's cannot fail
		rooms[i] = budget - b.Scratch()
	}
	return slices.Min(rooms)
}

// Load opens the checkpoint at a path or URL.
func (r *Roster) Load(ctx context.Context, path string, req Request) (*Model, error) {
	leave, err := r.Enter(req.On)
	if err != nil {
		return nil, err
	}
	defer leave()
	ctx, done := await.EndingWith(ctx, r.ctx) // Shut must not wait for an origin
	defer done()
	reading := r.reading
	reading.Alone = req.Alone
	src, err := catalog.Open(ctx, path, reading)
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return nil, context.Cause(ctx)
	} else if err != nil {
		return nil, err
	}
	return r.Adopt(ctx, src, req)
}

// Find opens the weights that were published under a key.
func (r *Roster) Find(ctx context.Context, key string, req Request) (*Model, error) {
	leave, err := r.Enter(req.On)
	if err != nil {
		return nil, err
	}
	defer leave()
	req.With = append([]string{key}, req.With...)
	return r.Adopt(ctx, catalog.Named(key), req)
}

// Adopt makes a model of src, or closes it. The caller has entered.
func (r *Roster) Adopt(ctx context.Context, src *catalog.Source, req Request) (*Model, error) {
	m := &Model{roster: r}
	err := src.Join(ctx, r.Cache, req.With)
	if err == nil {
		m.Manifest, err = catalog.NewManifest(src, req.Groups, req.On[0].Device().Info().Granule, req.room(ctx))
	}
	var suggested string
	if err == nil {
		suggested, err = m.place(ctx, req)
	}
	if err == nil {
		err = r.register(m, req, suggested)
	}
	if err != nil {
		// Nobody can try this again, so what it leaves is freed with the backend.
		return nil, errors.Join(err, m.Placements.Free(context.WithoutCancel(ctx)), src.Close())
	}
	for _, warning := range src.Warnings {
		r.log.Warn(warning, "model", text.Safe(m.Name))
	}
	return m, nil
}

// place passes over the devices that are lost, unless all are.
func (m *Model) place(ctx context.Context, req Request) (name string, err error) {
	var lost error
	for _, b := range req.On {
		p, suggested, err := b.Place(ctx, m.Manifest, req.Request)
		if errors.Is(err, vram.ErrLost) {
			lost = cmp.Or(lost, err)
			continue
		} else if err != nil {
			return "", err
		}
		m.on, m.Placements, name = append(m.on, b), append(m.Placements, p), suggested
	}
	if len(m.on) == 0 {
		return "", lost
	}
	return name, nil
}

func (r *Roster) register(m *Model, req Request, suggested string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	m.Name = cmp.Or(req.Name, suggested)
	for n := 2; slices.ContainsFunc(r.models, func(other *Model) bool { return other.Name == m.Name }); n++ {
		if req.Name != "" {
			return fmt.Errorf("%w: the store has a model named %s; unload it, or choose another name", errs.ErrArgument, errs.Quote(m.Name))
		}
		m.Name = fmt.Sprintf("%s#%d", suggested, n)
	}
	m.ctx, m.cancel = context.WithCancelCause(r.ctx)
	m.EndWith(m.ctx)
	for _, p := range m.Placements {
		p.Start(m.Name, req.Priority)
	}
	r.models = append(r.models, m)
	return nil
}
