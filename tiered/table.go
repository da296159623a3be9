package tiered

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/engine"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/kernel"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/table"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// TableOptions shape an expert table. The zero value works.
type TableOptions struct {
	// Layers are in the order of a pass. The default is all expert groups, with a layer for those whose names differ only after the last dot.
	// Numbers there must then count from 0, with no gap.
	Layers []TableLayer
	// Groups, if set, are the groups to choose from, in place of the model's.
	Groups []Group
	// VRAM is the most that it may take. The default is all of the budget that pins, schedules and other tables leave.
	VRAM int64
	// Slots is how many experts are to lie raw before any lies packed in VRAM. The default is one layer's.
	Slots int
	// Yield is as [ScheduleOptions.Yield].
	Yield bool
}

// TableLayer is a layer of an expert table.
type TableLayer struct {
	// Experts names a group for each number that the router may choose. Their parts must match in dtype and shape.
	// Parts count in the order of their names, or in the caller's where the caller defined the groups.
	Experts []string `json:"experts"`
	// Joined says how many consecutive parts make each stack, joined along their first dimension. The default is one each.
	Joined []int `json:"joined,omitempty"`
}

// Choices is a router's output in device memory: int32 or, if Wide, int64. It may repeat an expert, and pad with -1.
type Choices struct {
	Experts vram.Ptr
	Count   int
	Wide    bool
	// Slots, unless it is zero, gets the slot of each choice, in the same type. That is -1 for one that names no expert of the wave.
	Slots vram.Ptr
}

// ExpertTable keeps all of a mixture's experts in pinned RAM, and lends slots in VRAM that the device fills itself.
// The host reads nothing back, so a whole step of decoding can be a CUDA graph. It holds its memory as a [Schedule] does.
type ExpertTable struct {
	model *Model
	table *table.Table
}

// ExpertTable makes one on the consumer's device, and returns once all the experts have been read and checked.
// With [Options.Pack] it packs first. It returns an [ErrTooLarge] if RAM cannot hold the experts, and an
// [errors.ErrUnsupported] on a connected store or a device with no memory of its own. Leases still serve.
func (c *Consumer) ExpertTable(ctx context.Context, m *Model, opts TableOptions) (*ExpertTable, error) {
	p, err := c.own(m, "an expert table")
	if err != nil {
		return nil, err
	}
	if port, _ := p.Host(); port.Info().Host || port.Info().Integrated {
		return nil, fmt.Errorf("%w: %w: an expert table moves experts from RAM to VRAM, and the memory of %s is RAM; use leases", ErrArgument, errors.ErrUnsupported, port.Info().Name)
	}
	spec, err := specifyTable(p, opts)
	if err != nil {
		return nil, err
	}
	t, err := table.New(ctx, p, spec)
	if err != nil {
		return nil, public(err)
	}
	return &ExpertTable{m, t}, nil
}

func specifyTable(p *engine.Placement, opts TableOptions) (table.Spec, error) {
	spec := table.Spec{Limit: opts.VRAM, Slots: opts.Slots, Yields: opts.Yield}
	groups, find, err := choices(p, opts.Groups)
	if err != nil {
		return spec, err
	}
	if len(opts.Layers) == 0 {
		if opts.Layers, err = expertLayers(groups); err != nil {
			return spec, err
		}
	}
	if opts.VRAM < 0 || len(opts.Layers) == 0 {
		return spec, fmt.Errorf("%w: an expert table needs some layers of experts, and VRAM that is not negative; `tierctl inspect` lists the experts", ErrArgument)
	}
	derived := len(opts.Groups) == 0 && len(p.Manifest().Defined) == 0
	for i, given := range opts.Layers {
		layer := table.Layer{Joined: given.Joined}
		for _, name := range given.Experts {
			g, err := find(name)
			if err != nil {
				return spec, err
			}
			items := slices.Clone(groups[g].Items)
			if derived { // they are in the order of the files, which may differ from one expert to the next
				slices.SortFunc(items, func(a, b layout.Item) int { return strings.Compare(a.Name, b.Name) })
			}
			layer.Experts = append(layer.Experts, layout.Group{Name: name, Items: items})
		}
		if len(layer.Experts) == 0 {
			return spec, fmt.Errorf("%w: layer %d of the expert table has no expert", ErrArgument, i)
		}
		if len(layer.Joined) == 0 {
			layer.Joined = slices.Repeat([]int{1}, len(layer.Experts[0].Items))
		}
		if _, err := stacksOf(p, &layer, 1); err != nil {
			return spec, err
		}
		spec.Layers = append(spec.Layers, layer)
	}
	return spec, nil
}

func expertLayers(groups []layout.Group) (layers []TableLayer, _ error) {
	byPrefix := map[string]int{}
	for _, g := range groups {
		if !g.Expert {
			continue
		}
		prefix := g.Name[:strings.LastIndexByte(g.Name, '.')+1]
		if _, seen := byPrefix[prefix]; !seen {
			byPrefix[prefix], layers = len(layers), append(layers, TableLayer{})
		}
		l := &layers[byPrefix[prefix]]
		if number, err := strconv.Atoi(g.Name[len(prefix):]); err == nil && number != len(l.Experts) {
			return nil, fmt.Errorf("%w: the expert %s would answer the choice %d, since its layer's are not numbered 0, 1, 2 and so on; give the layers, with a group for each number that the router may choose",
				ErrArgument, errs.Quote(g.Name), len(l.Experts))
		}
		l.Experts = append(l.Experts, g.Name)
	}
	return layers, nil
}

// stacksOf describes a layer's stacks. Each has the name of expert 0's first part in it.
func stacksOf(p *engine.Placement, l *table.Layer, slots int) (stacks []TensorInfo, _ error) {
	tensors, items := p.Manifest().Tensors, l.Experts[0].Items
	misfit := fmt.Errorf("%w: the parts of %s cannot be joined as %v; each count must take parts that differ only in their first dimension, and the counts must add up to %d",
		ErrArgument, errs.Quote(l.Experts[0].Name), l.Joined, len(items))
	for _, n := range l.Joined {
		if n < 1 || n > len(items) {
			return nil, misfit
		}
		first := &items[0]
		stack := TensorInfo{Name: first.Name, DType: tensors[first.Tensor].DType, Shape: slices.Clone(first.Shape), Bytes: first.Bytes()}
		for _, item := range items[1:n] {
			if tensors[item.Tensor].DType != stack.DType || len(item.Shape) == 0 || len(stack.Shape) == 0 || !slices.Equal(item.Shape[1:], stack.Shape[1:]) {
				return nil, misfit
			}
			stack.Shape[0], stack.Bytes = stack.Shape[0]+item.Shape[0], stack.Bytes+item.Bytes()
		}
		if sliced := first.Bytes() < tensors[first.Tensor].Bytes; sliced && n == 1 && stack.Shape[0] == 1 {
			stack.Shape = stack.Shape[1:] // a row of a tensor that was stacked already
		}
		stack.Shape, stack.Bytes = slices.Insert(stack.Shape, 0, int64(slots)), int64(slots)*stack.Bytes
		stacks, items = append(stacks, stack), items[n:]
	}
	if len(items) > 0 {
		return nil, misfit
	}
	return stacks, nil
}

// TableSlots is where a layer's experts appear. Layers share their slots, which are fewer than 1,024.
type TableSlots struct {
	Experts, Slots int
	// Stacks have the slots as their first dimension. A slot is valid from a Fetch that gives it until the table's next.
	Stacks []Tensor
	// Map is an int32 for each of the layer's experts: its slot if the latest Fetch gave it one, and else -1.
	Map vram.Ptr
}

// Layers returns each layer's slots. The addresses never change.
func (t *ExpertTable) Layers() []TableSlots {
	return convert(t.table.Layers, func(l table.Layer) TableSlots {
		slots := TableSlots{Experts: l.Pool.Experts, Slots: l.Pool.Slots, Map: l.Pool.Map()}
		stacks, _ := stacksOf(t.table.Model(), &l, l.Pool.Slots) // it was checked
		for i, info := range stacks {
			slots.Stacks = append(slots.Stacks, Tensor{TensorInfo: info, Group: l.Experts[0].Name, Ptr: l.Stacks[i]})
		}
		return slots
	})
}

// Status says what the table holds while it is awake.
func (t *ExpertTable) Status() HoldingStatus { return HoldingStatus(t.table.Holdings().Status) }

// Waves returns how many calls of Fetch a layer takes for so many choices: one, unless they could name more experts than it has slots.
// Each wave is a range of experts, so none is fetched twice.
func (t *ExpertTable) Waves(layer, choices int) int { return t.table.Waves(layer, choices) }

// Fetch queues on stream all that gives the chosen experts of a wave their slots. It does not wait, and can be captured.
// Calls, and the kernels that read the slots, must be ordered: on one stream, or with Join in between.
//
// A choice that names no expert gets the slot -1. It is counted, and a later Fetch returns an [ErrArgument] for it.
// With no choices it only begins a pass. A table that has yielded gives an [ErrClosed].
func (t *ExpertTable) Fetch(stream vram.StreamID, layer, wave int, c Choices) error {
	if c.Count > 0 && c.Experts == 0 {
		return fmt.Errorf("%w: %d choices have no address", ErrArgument, c.Count)
	}
	if c.Slots == c.Experts && t.Waves(layer, c.Count) > 1 {
		return fmt.Errorf("%w: the slots would overwrite the choices, which the next wave reads; give them memory of their own", ErrArgument)
	}
	return t.table.Fetch(stream, layer, wave, kernel.Call{Choices: c.Experts, Slots: c.Slots, Count: c.Count, Wide: c.Wide})
}

// Join ends a pass, once its kernels have been queued. The next Fetch may then be on another stream, and a table that yields may go.
func (t *ExpertTable) Join() error { return t.table.Join() }

// Sleep waits for all work on the device, and gives the table's VRAM back. The experts stay in RAM whichever tier is named.
// No graph may be replayed until Wake.
func (t *ExpertTable) Sleep(ctx context.Context, to stats.Tier) error {
	if err := backend.CheckSleep(to); err != nil {
		return err
	}
	return t.table.Sleep(ctx)
}

// Wake undoes Sleep. The slots are empty, at the same addresses, and the same graphs replay.
func (t *ExpertTable) Wake(ctx context.Context) error { return public(t.table.Wake(ctx)) }

// Close is as [Schedule.Close].
func (t *ExpertTable) Close() error { return t.table.Close() }
