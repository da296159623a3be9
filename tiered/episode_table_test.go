package tiered_test

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// routed is an expert table, and what it was made of.
type routed struct {
	*tiered.ExpertTable
	tiered.TableOptions
	from *loaded
}

// table makes an expert table, routes a few passes through it, and closes it. It captures as [actor.schedule] does.
func (a *actor) table(ctx context.Context, m *loaded) error {
	opts := tiered.TableOptions{Layers: a.pickLayers(m), Yield: a.IntN(2) == 0, VRAM: a.granule * (1 + a.Int64N(12))}
	if a.connected || a.device == "none" || opts.Layers == nil {
		return nil
	}
	if err := errors.Join(a.release(0), a.checkKernels()); err != nil {
		return err
	}
	if !opts.Yield {
		a.firmBegun.Add(1)
		defer a.firmEnded.Add(1)
	}
	kinds := []error{tiered.ErrTooLarge, tiered.ErrBusy}
	t, err := a.consumer.ExpertTable(ctx, m.Model, opts)
	if err != nil {
		return a.allow(ctx, m, err, kinds...)
	}
	if opts.Yield {
		kinds = append(kinds, tiered.ErrClosed)
	}
	for n := 1 + a.IntN(4); n > 0 && err == nil; n-- {
		if err = a.routePass(routed{t, opts, m}); err == nil && !opts.Yield && a.IntN(3) == 0 {
			err = cmp.Or(t.Sleep(ctx, []stats.Tier{stats.RAM, stats.NVMe}[a.IntN(2)]), t.Wake(ctx))
		}
	}
	if !errors.Is(err, errWrongBytes) {
		err = a.allow(ctx, m, err, kinds...)
	}
	for closeErr := t.Close(); closeErr != nil && err == nil; closeErr = t.Close() {
		err = a.allow(ctx, m, closeErr)
	}
	return errors.Join(err, a.checkKernels())
}

// pickLayers shuffles some of the model's layers. They may repeat, so that even one layer fills a pool that has cells.
func (a *actor) pickLayers(m *loaded) (layers []tiered.TableLayer) {
	experts := slices.DeleteFunc(slices.Clone(m.groups), func(g tiered.GroupInfo) bool { return !g.Expert })
	for n := 1 + a.IntN(4); n > 0 && len(experts) > 0; n-- {
		var names []string
		one := experts[a.IntN(len(experts))].Name
		for _, i := range a.Perm(len(experts)) {
			if name := experts[i].Name; strings.TrimSuffix(name, path.Ext(name)) == strings.TrimSuffix(one, path.Ext(one)) {
				names = append(names, name)
			}
		}
		layers = append(layers, tiered.TableLayer{Experts: names})
	}
	return layers
}

// routePass takes a token or a prompt through the layers, and leaves its last kernels queued. It may abandon the pass.
func (a *actor) routePass(t routed) error {
	count := []int{1, 2, 2, 3, 40}[a.IntN(5)]
	for l, layer := range t.TableOptions.Layers {
		chosen := make([]int, count)
		for i := range chosen {
			chosen[i] = a.IntN(len(layer.Experts)+1) - 1
		}
		if err := a.route(t, l, chosen); err != nil || a.IntN(16) == 0 {
			return err
		}
	}
	return t.Join()
}

// route reads the slots of each wave. Exactly one must have each expert, and none the padding.
func (a *actor) route(t routed, l int, chosen []int) error {
	waves := make([]int, len(chosen))
	for wave := range t.Waves(l, len(chosen)) {
		slots, err := a.fetch(t, l, wave, chosen)
		if err != nil {
			return err
		}
		for i, slot := range slots {
			if waves[i] += min(slot+1, 1); slot >= 0 && chosen[i] >= 0 && slices.Index(chosen, chosen[i]) == i {
				if err := a.readSlot(t, l, chosen[i], slot); err != nil {
					return err
				}
			}
		}
	}
	for i, e := range chosen {
		if waves[i] != min(e+1, 1) {
			return fmt.Errorf("%w: the choice %d of layer %d had a slot in %d waves", errWrongBytes, e, l, waves[i])
		}
	}
	return nil
}

// fetch returns the slot of each choice. Both pass through the kernels' output, once that has been checked.
func (a *actor) fetch(t routed, l, wave int, chosen []int) (slots []int, err error) {
	if err := a.checkKernels(); err != nil {
		return nil, err
	}
	width := 4 << a.IntN(2)
	host, bytes := a.output.host, width*len(chosen)
	for i, e := range chosen {
		binary.LittleEndian.PutUint64(host[width*i:], uint64(e))
	}
	choices := tiered.Choices{Experts: a.output.ptr, Slots: a.output.ptr + vram.Ptr(bytes), Count: len(chosen), Wide: width == 8}
	if err := a.dev.Upload(a.stream, choices.Experts, host[:bytes]); err != nil {
		return nil, err
	}
	fetch := func() error { return t.Fetch(a.stream, l, wave, choices) }
	if t.Yield || a.device != "sim" || a.IntN(4) > 0 {
		err = fetch()
	} else {
		var g vram.Graph
		if g, err = a.capture(fetch); err == nil {
			err = errors.Join(a.dev.Graphs().Replay(g, a.stream), a.dev.Graphs().Destroy(g))
		}
	}
	err = errors.Join(err, a.dev.Download(a.stream, host[:bytes], choices.Slots), a.dev.Sync(a.stream))
	for i := range chosen {
		slots = append(slots, int(int32(binary.LittleEndian.Uint32(host[width*i:]))))
	}
	return slots, err
}

// readSlot launches a kernel on one of an expert's tensors.
func (a *actor) readSlot(t routed, l, expert, slot int) error {
	names, layer := t.TableOptions.Layers[l].Experts, t.ExpertTable.Layers()[l]
	if slot >= layer.Slots {
		return fmt.Errorf("%w: %s has the slot %d of %d", errWrongBytes, names[expert], slot, layer.Slots)
	}
	for i := range layer.Stacks {
		row := &layer.Stacks[i] // it is named after the layer's first expert
		row.Name = strings.Replace(row.Name, "experts"+path.Ext(names[0]), "experts"+path.Ext(names[expert]), 1)
		row.Group, row.Bytes = names[expert], row.Bytes/int64(layer.Slots)
		row.Ptr += vram.Ptr(int64(slot) * row.Bytes)
	}
	tensor, want, err := a.pickTensor(t.from, layer.Stacks)
	if err != nil {
		return err
	}
	return a.launch(tensor, want, fmt.Sprintf("slot %d of an expert table", slot))
}
