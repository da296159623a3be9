package tiered

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/engine"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/schedule"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// ScheduleOptions shape a schedule. The zero value works.
type ScheduleOptions struct {
	// Order names the group of each step. The default is the order that the consumer has been seen
	// to repeat, and else the dense groups' own. A group that comes twice stays in VRAM.
	Order []string
	// Groups, if set, are the groups to choose from, in place of the model's.
	// Small steps, such as one matrix each, leave most of the budget for what stays.
	Groups []Group
	// Resident groups stay raw in VRAM, and so are valid at any time. The default Order leaves them out.
	Resident []string
	// Sparse groups are read a few rows at a time, as an embedding table is. They may stay in pinned RAM, where kernels
	// then read them; one that is also Resident is valid at any time there too.
	Sparse []string
	// Rows says, of any group, how many rows its kernels multiply with it, such as the tokens of a batch. Where
	// steps differ in that, the copies are put beside those that compute for long. It affects only speed.
	Rows map[string]int
	// VRAM is the most that it may take. The default is all of the budget that pins and other schedules leave.
	VRAM int64
	// Yield makes a schedule that takes no other model's memory, and that closes itself between
	// passes as soon as anything else needs room or a budget changes. It cannot be captured.
	Yield bool
}

// Schedule is a fixed order of steps, for which everything has been decided: what stays in
// VRAM raw, what stays there packed, and what streams from pinned RAM. Each tensor has one address,
// and a step only queues copies, decodes and events, so it can be captured in a CUDA graph.
//
// It holds its memory as a lease does, until it sleeps or is closed. An acquire that needs that room gets an [ErrBusy].
type Schedule struct {
	model    *Model
	schedule *schedule.Schedule
	groups   map[string]*schedule.Group
}

// Schedule makes a schedule on the consumer's device, and returns once all its bytes have been read and checked.
// With [Options.Pack] it packs first. It returns an [ErrTooLarge] if VRAM and RAM together cannot hold
// the groups, and an [errors.ErrUnsupported] on a connected store. Leases still serve.
func (c *Consumer) Schedule(ctx context.Context, m *Model, opts ScheduleOptions) (*Schedule, error) {
	p, err := c.own(m, "a schedule")
	if err != nil {
		return nil, err
	}
	spec, err := c.specify(p, opts)
	if err != nil {
		return nil, err
	}
	s := &Schedule{model: m, groups: map[string]*schedule.Group{}}
	if s.schedule, err = schedule.New(ctx, p, spec); err != nil {
		return nil, public(err)
	}
	for i := range s.schedule.Groups {
		s.groups[s.schedule.Groups[i].Name] = &s.schedule.Groups[i]
	}
	return s, nil
}

// own returns the model's placement, if that is in this process.
func (c *Consumer) own(m *Model, what string) (*engine.Placement, error) {
	p, _, err := c.resolve(m, nil, nil)
	if err != nil {
		return nil, err
	}
	if own, ok := p.(*engine.Placement); ok {
		return own, nil
	}
	return nil, fmt.Errorf("%w: %w: %s needs the store's RAM in this process, and a connected store has its server's; use leases, or open a store of your own",
		ErrArgument, errors.ErrUnsupported, what)
}

// choices returns the groups that a caller has defined, or else the model's, and a way to find them by name.
func choices(p *engine.Placement, defined []Group) (groups []layout.Group, find func(string) (int, error), err error) {
	if groups = p.Manifest().Groups; len(defined) > 0 {
		if groups, err = p.Manifest().Define(convert(defined, Group.internal)); err != nil {
			return nil, nil, err
		}
	}
	byName := make(map[string]int, len(groups))
	for i, g := range groups {
		byName[g.Name] = i
	}
	return groups, func(name string) (int, error) {
		if i, ok := byName[name]; ok {
			return i, nil
		}
		return 0, fmt.Errorf("group %s %w among those given for %s", errs.Quote(name), ErrNotFound, errs.Quote(p.Name()))
	}, nil
}

func (c *Consumer) specify(p *engine.Placement, opts ScheduleOptions) (spec schedule.Spec, err error) {
	groups, find, err := choices(p, opts.Groups)
	if err != nil {
		return spec, err
	}
	order, resident, sparse := opts.Order, setOf(opts.Resident), setOf(opts.Sparse)
	if len(order) == 0 {
		if len(opts.Groups) == 0 {
			order = p.Manifest().Names(c.consumer.(*engine.Consumer).Cycle(p))
		}
		if len(order) == 0 {
			for _, g := range groups {
				if !g.Expert {
					order = append(order, g.Name)
				}
			}
		}
		order = slices.DeleteFunc(order, func(name string) bool { return resident[name] })
	}
	spec.Limit, spec.Yields = opts.VRAM, opts.Yield
	chosen := map[int]int{}
	for n, name := range slices.Concat(order, opts.Resident, opts.Sparse) {
		i, err := find(name)
		if err != nil {
			return spec, err
		}
		if _, seen := chosen[i]; !seen && n < len(order)+len(opts.Resident) {
			chosen[i] = len(spec.Groups)
			own := layout.Group{Name: name, Items: slices.Clone(groups[i].Items)}
			spec.Groups = append(spec.Groups, schedule.Group{Group: own, Fixed: resident[name], Sparse: sparse[name], Rows: opts.Rows[name]})
		}
		if n < len(order) {
			spec.Order = append(spec.Order, chosen[i])
		}
	}
	for name, rows := range opts.Rows {
		if _, err := find(name); err != nil {
			return spec, err
		} else if rows < 0 {
			return spec, fmt.Errorf("%w: group %s has a negative number of rows", ErrArgument, errs.Quote(name))
		}
	}
	switch {
	case opts.VRAM < 0:
		err = fmt.Errorf("%w: a schedule's VRAM is negative", ErrArgument)
	case len(spec.Groups) == 0 || len(spec.Order) == 0 && opts.Yield:
		err = fmt.Errorf("%w: the schedule would have no step; name some groups in its order", ErrArgument)
	}
	return spec, err
}

func setOf(names []string) map[string]bool {
	set := make(map[string]bool, len(names))
	for _, name := range names {
		set[name] = true
	}
	return set
}

// Order names the group of each step.
func (s *Schedule) Order() []string {
	return convert(s.schedule.Order, func(g int) string { return s.schedule.Groups[g].Name })
}

// Status says what the schedule holds while it is awake.
func (s *Schedule) Status() HoldingStatus { return HoldingStatus(s.schedule.Holdings().Status) }

// Tensors yields a group's tensors, and none for a group that the schedule lacks. Their addresses never
// change, but are valid only in the group's turn: see [Schedule.Step]. At other times they show other weights.
func (s *Schedule) Tensors(group string) iter.Seq[Tensor] {
	return func(yield func(Tensor) bool) {
		g := s.groups[group]
		for i := 0; g != nil && i < len(g.Items); i++ {
			if !yield(s.model.tensor(&g.Group, i, func() vram.Ptr { return g.Base })) {
				return
			}
		}
	}
}

// Step begins the turn of a step's group, for the work that is queued on stream until the next Step. It does not wait.
//
// Steps come in order, or the error is an [ErrArgument]. Step 0 is always in turn, so a pass may be
// abandoned. A schedule that has yielded gives an [ErrClosed].
func (s *Schedule) Step(stream vram.StreamID, step int) error { return s.schedule.Step(stream, step) }

// Join has the stream of the latest step wait for the schedule's copies. Call it when the work of a pass
// has been queued, and before a capture ends or begins or the stream changes: a graph may so hold any run of steps.
// Replay graphs in the order of their steps; one that is out of turn fails the next Step.
func (s *Schedule) Join() error { return s.schedule.Join() }

// Sleep waits for all work on the device, and gives the schedule's VRAM back. With [stats.RAM], what was there goes
// to RAM as far as that has room. What streams stays in RAM either way. No graph may be replayed until Wake.
func (s *Schedule) Sleep(ctx context.Context, to stats.Tier) error {
	if err := backend.CheckSleep(to); err != nil {
		return err
	}
	return s.schedule.Sleep(ctx, to)
}

// Wake undoes Sleep. The addresses are the same, and the same graphs replay.
func (s *Schedule) Wake(ctx context.Context) error { return public(s.schedule.Wake(ctx)) }

// Close waits for all work on the device, and frees the schedule. No graph of it may be replayed afterwards.
// A schedule that yields or sleeps is also closed with its model.
func (s *Schedule) Close() error { return s.schedule.Close() }
