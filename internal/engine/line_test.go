package engine

import (
	"errors"
	"slices"
	"testing"
)

type ask struct {
	name          string
	size          int
	holder, aside bool
}

// pantry is room that comes back only when a test says so.
type pantry struct {
	capacity, free int
	moving         bool
	served         []string
}

var errNever, errDeadlock = errors.New("never"), errors.New("deadlock")

func (p *pantry) Never(a ask) error {
	if a.size > p.capacity {
		return errNever
	}
	return nil
}

func (p *pantry) Grant(a ask, _ bool) bool {
	fits := a.size <= p.free
	if fits {
		p.free, p.served = p.free-a.size, append(p.served, a.name)
	}
	return fits
}

func (*pantry) Holds(a ask) bool    { return a.holder }
func (*pantry) Aside(a ask) bool    { return a.aside }
func (p *pantry) Coming([]ask) bool { return p.moving }
func (*pantry) Busy(ask) error      { return errDeadlock }
func (*pantry) Left(ask)            {}

func TestWhoIsServed(t *testing.T) {
	for name, c := range map[string]struct {
		asks   []ask
		served []string
	}{
		"in order":                        {[]ask{{name: "a", size: 1}, {name: "b", size: 1}, {name: "c", size: 1}}, []string{"a", "b"}},
		"nobody passes one that is large": {[]ask{{name: "a", size: 3}, {name: "b", size: 1}}, nil},
		"but one that holds leases":       {[]ask{{name: "a", size: 3}, {name: "b", size: 1, holder: true}}, []string{"b"}},
		"or all, once it stands aside":    {[]ask{{name: "a", size: 3, aside: true}, {name: "b", size: 1}}, []string{"b"}},
		"what can never fit is no hurdle": {[]ask{{name: "a", size: 9}, {name: "b", size: 1}}, []string{"b"}},
	} {
		p := &pantry{capacity: 4, free: 2, moving: true}
		l := line[ask]{room: p}
		for _, a := range c.asks {
			l.join(a)
		}
		if l.serve(); !slices.Equal(p.served, c.served) {
			t.Errorf("%s: served %v, want %v", name, p.served, c.served)
		}
	}
}

func TestOvertakingEnds(t *testing.T) {
	p := &pantry{capacity: 4, moving: true}
	l := line[ask]{room: p}
	large := l.join(ask{size: 4})
	for l.serve(); len(l.waiters) == 1; l.serve() {
		p.free = 1
		l.join(ask{size: 1, holder: true})
	}
	if len(p.served) != maxOvertaken {
		t.Errorf("it was overtaken %d times", len(p.served))
	}
	p.free = 4
	if l.serve(); len(large.outcome) == 0 {
		t.Error("the large request still waits")
	}
}

func TestADeadlockFailsTheNewestHolder(t *testing.T) {
	p := &pantry{capacity: 4, moving: true}
	l := line[ask]{room: p}
	older, newer, other := l.join(ask{size: 1, holder: true}), l.join(ask{size: 1, holder: true}), l.join(ask{size: 1})
	if l.serve() {
		t.Fatal("nobody waits, though room may come")
	}
	p.moving = false
	l.breakDeadlock()
	if len(older.outcome)+len(other.outcome) > 0 || len(newer.outcome) == 0 || !errors.Is(<-newer.outcome, errDeadlock) {
		t.Error("another was failed")
	}
}
