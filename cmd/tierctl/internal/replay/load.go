package replay

import (
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/tierstore/tierstore/internal/trace"
)

// maxBytes keeps sums of sizes from overflowing.
const maxBytes = 1 << 60

// maxImplied bounds the groups that wakes stand for without listing them: each
// takes memory, and a short trace could otherwise imply billions.
const maxImplied = 1 << 26

// loader follows a trace's names, leases and pins. None of that depends on a policy.
type loader struct {
	*Trace
	groupNamed  map[string]int32
	modelNamed  map[string]int32
	active      map[int64]*consumer
	leases      map[uint64]lease
	states      []groupState
	firstNamed  []mention // of each model
	loaded      int64
	held        int64
	impliedLeft int
}

type groupState struct {
	name     string
	line     int // of its declaration
	listedAt int // the latest line that named it
	holds    int
	pinned   bool
}

type mention struct {
	name string
	line int
}

type consumer struct {
	index   int32
	leases  int    // with ids
	unnamed *event // its lease with no id
}

type lease struct {
	acquire event
	holder  *consumer
	line    int
}

// Load reads a whole trace. A fault in it is a [*trace.Error].
func Load(src io.Reader) (*Trace, error) { return load(src, maxImplied) }

func load(src io.Reader, implied int) (*Trace, error) {
	l := loader{
		Trace: new(Trace), groupNamed: map[string]int32{}, modelNamed: map[string]int32{},
		active: map[int64]*consumer{}, leases: map[uint64]lease{}, impliedLeft: implied,
	}
	r := trace.NewReader(src)
	for {
		rec, err := r.Read()
		if errors.Is(err, io.EOF) {
			return l.finish(r.Warnings())
		}
		if err != nil {
			return nil, err
		}
		if err := l.add(&rec); err != nil {
			return nil, &trace.Error{Line: rec.Line, Err: err}
		}
	}
}

func (l *loader) finish(warnings []string) (*Trace, error) {
	if l.Acquires == 0 {
		const cause = `the trace has no "acquire" record, so there is nothing to replay`
		if len(warnings) > 0 {
			return nil, fmt.Errorf("%s, and without it %s", warnings[0], cause)
		}
		return nil, errors.New(cause)
	}
	l.Warnings = warnings
	l.mixture = newMixture(l.Trace, func(g int32) string { return l.states[g].name })
	for m, first := range l.firstNamed {
		if len(l.models[m]) == 0 {
			l.Warnings = append(l.Warnings, fmt.Sprintf("line %d names the model %.200q, which has no groups", first.line, first.name))
			break
		}
	}
	return l.Trace, nil
}

func (l *loader) add(rec *trace.Record) error {
	switch rec.Kind {
	case trace.Declare:
		return l.declare(rec)
	case trace.Release:
		return l.release(rec.ID)
	case trace.EndConsumer:
		return l.endConsumer(rec.Consumer)
	case trace.Unload:
		return l.unload(rec)
	case trace.Wake:
		return l.wake(rec)
	case trace.Priority, trace.Sleep:
		l.emit(event{kind: rec.Kind, subject: l.model(rec), amount: int64(rec.Priority)})
		return nil
	}
	groups, err := l.resolve(rec)
	if err != nil {
		return err
	}
	switch rec.Kind {
	case trace.Acquire:
		return l.acquire(rec, groups)
	case trace.Hint:
		l.emit(l.list(trace.Hint, l.consumer(rec.Consumer).index, groups))
	case trace.Pin:
		l.hold(l.list(trace.Pin, 0, l.setPinned(groups, true)), rec.Line)
	default:
		l.unpin(groups)
	}
	return nil
}

func (l *loader) emit(e event) { l.events = append(l.events, e) }

// list returns an event with a list of groups.
func (l *loader) list(kind trace.Kind, subject int32, groups []int32) event {
	from := len(l.refs)
	l.refs = append(l.refs, groups...)
	return event{kind: kind, subject: subject, from: uint32(from), to: uint32(len(l.refs))}
}

// resolve returns the groups that a record lists, each once.
func (l *loader) resolve(rec *trace.Record) ([]int32, error) {
	if len(l.refs) > math.MaxInt32 || len(l.events) >= math.MaxInt32 {
		return nil, errors.New("the trace names groups more than two billion times; replay a part of it")
	}
	groups := make([]int32, 0, len(rec.Groups))
	for _, name := range rec.Groups {
		g, known := l.groupNamed[name]
		if !known {
			return nil, fmt.Errorf(`the group %.200q is not declared, or its model was unloaded; declare it on an earlier line, with "group" and "bytes"`, name)
		}
		if s := &l.states[g]; s.listedAt != rec.Line {
			s.listedAt = rec.Line
			groups = append(groups, g)
		}
	}
	return groups, nil
}

func (l *loader) model(rec *trace.Record) int32 {
	m, known := l.modelNamed[rec.Model]
	if !known {
		m = int32(len(l.models))
		l.modelNamed[rec.Model] = m
		l.models, l.firstNamed = append(l.models, nil), append(l.firstNamed, mention{rec.Model, rec.Line})
	}
	return m
}

func (l *loader) declare(rec *trace.Record) error {
	declared := group{bytes: rec.Bytes, model: l.model(rec), expert: rec.Expert}
	if g, known := l.groupNamed[rec.Group]; known {
		if l.groups[g] == declared {
			return nil
		}
		return fmt.Errorf("the group %.200q was declared differently on line %d; rename one, or unload its model first", rec.Group, l.states[g].line)
	}
	if l.loaded += rec.Bytes; l.loaded > maxBytes {
		return errors.New(`the groups add up to more than 1 EiB; check their "bytes"`)
	}
	l.Bytes = max(l.Bytes, l.loaded)
	g := int32(len(l.groups))
	l.groupNamed[rec.Group] = g
	l.groups, l.states = append(l.groups, declared), append(l.states, groupState{name: rec.Group, line: rec.Line})
	l.models[declared.model] = append(l.models[declared.model], g)
	l.emit(event{kind: trace.Declare, subject: g})
	return nil
}

func (l *loader) unload(rec *trace.Record) error {
	m := l.model(rec)
	l.unpin(l.models[m])
	l.releaseUnnamedOf(m)
	for _, g := range l.models[m] {
		if l.states[g].holds > 0 {
			return fmt.Errorf("the model is unloaded while its group %.200q is leased; release that first", l.states[g].name)
		}
		delete(l.groupNamed, l.states[g].name)
		l.loaded -= l.groups[g].bytes
	}
	delete(l.modelNamed, rec.Model)
	l.emit(event{kind: trace.Unload, subject: m})
	return nil
}

func (l *loader) wake(rec *trace.Record) error {
	m := l.model(rec)
	groups, err := l.resolve(rec)
	if err != nil {
		return err
	}
	if rec.Groups == nil {
		if l.impliedLeft -= len(l.models[m]); l.impliedLeft < 0 {
			return fmt.Errorf(`the wakes with no "groups" stand for more than the limit of %d groups; replay a part of the trace`, maxImplied)
		}
		groups = l.denseFirst(m)
	}
	e := l.list(trace.Wake, m, slices.DeleteFunc(groups, func(g int32) bool { return l.states[g].holds > 0 }))
	e.amount = l.held
	l.emit(e)
	return nil
}

func (l *loader) denseFirst(model int32) (groups []int32) {
	for _, experts := range []bool{false, true} {
		for _, g := range l.models[model] {
			if l.groups[g].expert == experts {
				groups = append(groups, g)
			}
		}
	}
	return groups
}
