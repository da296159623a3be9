package forecast

import (
	"context"
	"errors"
	"strings"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/declare"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Model is a checkpoint laid out for a device.
type Model struct {
	Name     string
	Bytes    int64
	Files    []string
	Warnings []string

	device  vram.Info
	tensors []checkpoint.Tensor
	layout  *layout.Layout
	packs   *pack.Set // nil without packing
	steps   []step
	// shares are what packing leaves of each block's bytes.
	shares []float64
}

// step is a dense group, or the experts that one router chooses from.
type step struct {
	first, count int // in the layout's groups
	routed       bool
}

// Open reads a checkpoint's headers and lays it out for a device, which need not exist.
// If packed, it forecasts packing, by what the cache folder holds or else by an estimate.
func Open(ctx context.Context, path string, device vram.Info, cache nvme.CacheOptions, packed bool) (*Model, error) {
	cache.Mode = nvme.Buffered
	ckpt, files, err := remote.OpenPath(ctx, path, remote.Options{Cache: cache})
	if err != nil {
		return nil, err
	}
	m := &Model{Name: ckpt.Name, Warnings: ckpt.Warnings, device: device, tensors: ckpt.Tensors}
	groups, err := layout.Derive(ckpt.Tensors)
	if packed {
		m.packs = openPacks(ctx, nvme.NewCache(cache, stats.New(nil)), ckpt.Tensors, files)
	}
	for _, f := range files {
		m.Files, err = append(m.Files, f.Name()), errors.Join(err, f.Close())
	}
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	for i := range ckpt.Tensors {
		m.Bytes += ckpt.Tensors[i].Bytes
	}
	m.layout, m.steps = layout.New(ckpt.Tensors, groups, device.Granule), stepsOf(groups)
	m.shares = m.packedShares()
	return m, nil
}

// Close lets go of the packed form in the cache folder.
func (m *Model) Close() error {
	if m.packs == nil {
		return nil
	}
	return m.packs.Close()
}

func stepsOf(groups []layout.Group) (steps []step) {
	router := func(i int) string { return strings.TrimRight(groups[i].Name, "0123456789") }
	for i, g := range groups {
		if last := len(steps) - 1; g.Expert && last >= 0 && steps[last].routed && router(i-1) == router(i) {
			steps[last].count++
		} else {
			steps = append(steps, step{i, 1, g.Expert})
		}
	}
	return steps
}

// Groups returns the number of groups.
func (m *Model) Groups() int { return len(m.layout.Groups) }

// Models share a store, and were opened for the same device and packing. A pass takes each in turn. There is at least one.
type Models []*Model

// Experts returns the most experts that one router chooses from, or zero for dense models.
func (ms Models) Experts() (most int) {
	for _, m := range ms {
		for _, s := range m.steps {
			if s.routed {
				most = max(most, s.count)
			}
		}
	}
	return most
}

// LeastBudget returns the least budget of the top tier under which each group can be acquired by itself.
func (ms Models) LeastBudget() (bytes int64) {
	var own []*vram.Block
	for _, m := range ms {
		all := m.memory()
		for _, g := range m.layout.Groups {
			own = own[:0]
			for _, b := range g.Blocks {
				own = append(own, all[b])
			}
			bytes = max(bytes, vram.Footprint(own))
		}
	}
	return ms[0].withScratch(bytes)
}

// ResidentBudget returns the least budget of the top tier under which nothing streams.
func (ms Models) ResidentBudget() int64 {
	var all []*vram.Block
	for _, m := range ms {
		all = append(all, m.memory()...)
	}
	return ms[0].withScratch(vram.Footprint(all))
}

func (m *Model) memory() []*vram.Block {
	blocks := make([]*vram.Block, len(m.layout.Blocks))
	for i := range blocks {
		blocks[i] = declare.Memory(m.layout, i, 0)
	}
	return blocks
}
