package engine

import "slices"

// maxOvertaken is how often requests of those who hold leases may go before a waiter.
// One that never lets go of everything would otherwise starve a waiter that needs it all.
const maxOvertaken = 1000

// line is requests that wait for room. They are served in order, but one whose consumer holds
// leases goes first, since it may be about to release them. It is not safe for concurrent use.
type line[R any] struct {
	room    room[R]
	waiters []*waiter[R] // oldest first
}

// room is what a line waits for. Its methods are exported, or linters would miss their use through a generic interface.
type room[R any] interface {
	// Never returns an error if no release could help r.
	Never(r R) error
	// Holds reports whether r's consumer holds leases.
	Holds(r R) bool
	// Aside reports whether r may wait for long, and should keep nobody waiting behind it.
	Aside(r R) bool
	// Grant gives r room, or changes nothing. As a last resort it may be less choosy.
	Grant(r R, lastResort bool) bool
	// Coming reports whether room may yet come for one of the requests, with no waiter's help.
	Coming(turn []R) bool
	// Busy returns the error that ends r's wait to break a deadlock.
	Busy(r R) error
	// Left says that r waits no more.
	Left(r R)
}

type waiter[R any] struct {
	request   R
	overtaken int
	outcome   chan error // receives once, when it leaves the line
}

func (l *line[R]) empty() bool { return len(l.waiters) == 0 }

func (l *line[R]) join(r R) *waiter[R] {
	w := &waiter[R]{request: r, outcome: make(chan error, 1)}
	l.waiters = append(l.waiters, w)
	return w
}

func (l *line[R]) dismiss(w *waiter[R], err error) {
	l.waiters = slices.DeleteFunc(l.waiters, func(other *waiter[R]) bool { return other == w })
	l.room.Left(w.request)
	w.outcome <- err
}

// serve settles the waiters that can be settled, and reports whether that was all.
func (l *line[R]) serve() bool {
	for !l.empty() {
		if !l.refuseOne() && !l.grantOne(false) && !l.breakDeadlock() {
			return false
		}
	}
	return true
}

func (l *line[R]) refuseOne() bool {
	for _, w := range l.waiters {
		if err := l.room.Never(w.request); err != nil {
			l.dismiss(w, err)
			return true
		}
	}
	return false
}

// turn returns the waiters whose turn it is.
func (l *line[R]) turn() []*waiter[R] {
	active := slices.DeleteFunc(slices.Clone(l.waiters), func(w *waiter[R]) bool { return l.room.Aside(w.request) })
	if len(active) == 0 {
		return l.waiters[:1]
	}
	if active[0].overtaken < maxOvertaken {
		holders := slices.DeleteFunc(slices.Clone(active), func(w *waiter[R]) bool { return !l.room.Holds(w.request) })
		if len(holders) > 0 {
			return holders
		}
	}
	return active[:1]
}

func (l *line[R]) grantOne(lastResort bool) bool {
	for _, w := range l.turn() {
		if l.room.Grant(w.request, lastResort) {
			for _, older := range l.waiters[:slices.Index(l.waiters, w)] {
				older.overtaken++
			}
			l.dismiss(w, nil)
			return true
		}
	}
	return false
}

// breakDeadlock fails the newest waiter that holds leases, if only waiters could make room.
func (l *line[R]) breakDeadlock() bool {
	var turn []R
	for _, w := range l.turn() {
		turn = append(turn, w.request)
	}
	if l.room.Coming(turn) {
		return false
	}
	if l.grantOne(true) {
		return true
	}
	victim := l.waiters[0]
	for _, w := range l.waiters {
		if l.room.Holds(w.request) {
			victim = w
		}
	}
	l.dismiss(victim, l.room.Busy(victim.request))
	return true
}
