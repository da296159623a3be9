package table

import (
	"context"
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/internal/kernel"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/vram"
)

// largest is the most that an expert may have. It is one parcel, whose offsets have 32 bits.
const largest = 1 << 30

// kind is the layers that may share a pool.
type kind struct {
	prefetch.ExpertKind
	layers []*Layer
}

func aligned(n int64) int64 { return (n + layout.Alignment - 1) / layout.Alignment * layout.Alignment }

// form is equal for two experts that can lie in the same slots.
func (t *Table) form(expert *layout.Group) (form string) {
	for _, item := range expert.Items {
		form += fmt.Sprint(t.model.Manifest().Tensors[item.Tensor].DType, item.Shape)
	}
	return form
}

// kinds checks the layers and sorts them.
func (t *Table) kinds() (kinds []*kind, _ error) {
	byForm := map[string]*kind{}
	for i := range t.Layers {
		l := &t.Layers[i]
		first := &l.Experts[0]
		form := t.form(first)
		if other := slices.IndexFunc(l.Experts, func(g layout.Group) bool { return t.form(&g) != form }); other >= 0 {
			return nil, fmt.Errorf("%w: the experts %s and %s differ in their tensors' dtypes or shapes; make them layers of their own, or use leases",
				errs.ErrArgument, errs.Quote(first.Name), errs.Quote(l.Experts[other].Name))
		}
		if bytes := first.Bytes(); bytes == 0 || bytes > largest*9/10 {
			return nil, fmt.Errorf("%w: the expert %s has %d bytes, and a table takes from 1 to %d; use leases", errs.ErrArgument, errs.Quote(first.Name), bytes, largest*9/10)
		}
		form += fmt.Sprint(len(l.Experts), l.Joined)
		if byForm[form] == nil {
			byForm[form] = &kind{ExpertKind: prefetch.ExpertKind{Experts: len(l.Experts), Raw: first.Bytes()}}
			kinds = append(kinds, byForm[form])
		}
		byForm[form].layers, byForm[form].Layers = append(byForm[form].layers, l), byForm[form].Layers+1
	}
	return kinds, nil
}

// choosePieces has each expert packed if it can be, and returns them all.
func (t *Table) choosePieces(ctx context.Context, kinds []*kind) (all []*host.Piece, _ error) {
	_, tenancy := t.model.Host()
	packed, err := tenancy.PackForHolding(ctx, t.Yields)
	if err != nil {
		return nil, err
	}
	for _, k := range kinds {
		var most int64
		for _, l := range k.layers {
			for i := range l.Experts {
				extents := l.Experts[i].Alone(t.model.Manifest().Tensors)
				var piece *host.Piece
				if packed {
					piece = tenancy.Packed(extents, largest)
				}
				if piece == nil {
					piece, most = tenancy.Raw(extents), k.Raw
				}
				l.pieces, most = append(l.pieces, piece), max(most, piece.Len())
			}
			all = append(all, l.pieces...)
		}
		if most < k.Raw {
			k.Packed = most
		}
	}
	return all, nil
}

// checkRAM refuses experts that cannot all stay there.
func (t *Table) checkRAM(pieces []*host.Piece) error {
	var needed int64
	for _, p := range pieces {
		needed += ramcache.Cost(p.Len())
	}
	if needed += ramcache.Cost(int64(len(pieces))*128 + 64<<10); needed > t.shelf.Room(pieces) {
		seen := t.port.Counters.Snapshot()
		return errs.TooLarge(t.String(), "RAM", seen.RAMBudget, host.LeastRAM(seen.RAMLeased+needed), "use leases, which can read from disk")
	}
	return nil
}

// overhead bounds what a kind takes beyond its slots and cells, in as many pools as it may get.
func (k *kind) overhead() int64 {
	all, first := k.Layers*k.Experts, k.layers[0]
	pools := min(k.Layers, 2*all/1000+1)
	one := kernel.Pool{SlotShape: prefetch.SlotShape{Experts: k.Experts}, Items: make([]kernel.Item, len(first.Experts[0].Items))}
	return int64(pools)*(one.StateSize()+int64(len(first.Joined)+3)*layout.Alignment) + int64(all)*64
}

// lay divides the room among the kinds by their sizes, and gives each layer a pool whose addresses count from zero.
// It returns what they take, or else the least room that would do.
func (t *Table) lay(kinds []*kind, room int64) (bytes int64, fits bool) {
	var least, rest int64
	for _, k := range kinds {
		least, rest = least+k.Least()+k.overhead(), rest+int64(k.Layers*k.Experts)*k.Raw-k.Least()
	}
	if least > room {
		return least, false
	}
	next := func(n int64) (at vram.Ptr) {
		at, bytes = vram.Ptr(bytes), aligned(bytes+n)
		return at
	}
	for _, k := range kinds {
		more := int64(k.Layers*k.Experts)*k.Raw - k.Least()
		if room-least < rest {
			more = int64(float64(room-least) * float64(more) / float64(rest))
		}
		layers := k.layers
		for _, shape := range prefetch.PlanSlots(k.ExpertKind, k.Least()+more, t.Slots) {
			pool := &kernel.Pool{SlotShape: shape, CellBytes: k.Packed, CellMemory: next(int64(shape.Cells) * k.Packed)}
			stacks := layStacks(pool, layers[0], next)
			pool.State = next(pool.StateSize())
			for i, l := range layers[:shape.Layers] {
				l.Pool, l.index, l.Stacks = pool, i, slices.Clone(stacks)
			}
			t.pools, layers = append(t.pools, pool), layers[shape.Layers:]
		}
	}
	return bytes, true
}

// layStacks leaves no gap between the slots of a stack, or between the items that are joined in one.
func layStacks(pool *kernel.Pool, l *Layer, next func(int64) vram.Ptr) (stacks []vram.Ptr) {
	items := l.Experts[0].Items
	for _, n := range l.Joined {
		stride := (&layout.Group{Items: items[:n]}).Bytes()
		at := next(int64(pool.Slots) * stride)
		stacks = append(stacks, at)
		for _, item := range items[:n] {
			pool.Items = append(pool.Items, kernel.Item{At: item.Offset, Bytes: item.Bytes(), First: at, Stride: stride})
			at += vram.Ptr(item.Bytes())
		}
		items = items[n:]
	}
	return stacks
}
