package replay

import (
	"fmt"
	"sort"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/trace"
)

// Trace is a checked trace, in memory. It may be replayed from many goroutines at once.
type Trace struct {
	Bytes    int64 // of all groups; where models are unloaded, the most at one time
	Acquires int
	Warnings []string

	groups    []group
	models    [][]int32 // the groups of each
	consumers int
	events    []event
	refs      []int32 // the events' lists of groups, end to end
	peaks     []peak  // rising
	mixture   *mixture
}

type group struct {
	bytes  int64
	model  int32
	expert bool
}

// event is a record with its names resolved and all that it implies spelled out:
// every lease that ends has a release, and a pin lists only what was not pinned.
type event struct {
	kind     trace.Kind
	subject  int32  // a group, a consumer or a model
	from, to uint32 // in refs; a release shares its acquire's
	amount   int64  // a priority, or the bytes held at a wake
}

// peak is a record after which more is held than ever before.
type peak struct {
	kind      trace.Kind
	line      int
	own, held int64
}

func (t *Trace) groupsOf(e event) []int32 { return t.refs[e.from:e.to] }

// Groups returns how many groups the trace declares.
func (t *Trace) Groups() int { return len(t.groups) }

// LeastBudget returns the most that is leased and pinned at once. No policy works with less.
func (t *Trace) LeastBudget() int64 {
	if len(t.peaks) == 0 {
		return 0
	}
	return t.peaks[len(t.peaks)-1].held
}

// Fits returns an error with the first line that finds no room in the budget, if there is one.
func (t *Trace) Fits(budget int64) error {
	i := sort.Search(len(t.peaks), func(i int) bool { return t.peaks[i].held > budget })
	if i == len(t.peaks) {
		return nil
	}
	p, beside := t.peaks[i], ""
	if p.own <= budget {
		beside = fmt.Sprintf(" while other leases and pins hold %s more", size.Format(p.held-p.own))
	}
	return &trace.Error{Line: p.line, Err: fmt.Errorf(
		"the %s takes %s%s, and the budget is %s; the least budget for this trace is %s (%d bytes)",
		p.kind, size.Format(p.own), beside, size.Format(budget), size.FormatUp(t.LeastBudget()), t.LeastBudget())}
}

// BeladyCaveat returns why Belady's uploads are only a reference on this trace,
// or nothing if they are the least that any policy can reach.
func (t *Trace) BeladyCaveat() string {
	for _, g := range t.refs {
		if t.groups[g].bytes != t.groups[t.refs[0]].bytes {
			return "the groups differ in size"
		}
	}
	for _, e := range t.events {
		if e.kind == trace.Wake {
			return "what a wake loads depends on the budget"
		}
	}
	return ""
}
