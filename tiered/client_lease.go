package tiered

import (
	"context"
	"errors"
	"time"

	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/vram"
)

const (
	// releaseGrace is how long an acquire waits for the release just before it.
	// If that is reported first, the server has one group's room more to fetch into.
	releaseGrace = 500 * time.Microsecond
	// hitsEvery is how often acquires that needed no call are reported.
	hitsEvery = 250 * time.Millisecond
)

// grant is a lease that the server holds for a consumer here. While the server
// has room to spare it gives one for each group, which is kept after use and
// serves that consumer's later leases without a call. Its fields are guarded by link.mu.
type grant struct {
	id       uint64
	model    *Model
	consumer *Consumer
	users    int
	keptFor  *group
	ends     vram.Fences   // of the leases that have used it
	released chan struct{} // made when its last use ends, and closed when the server has been told
}

func (l *link) acquire(ctx context.Context, lease *Lease) error {
	c, s := lease.consumer, l.store
	if ok, err := l.acquireKept(lease); ok || err != nil {
		return err
	}
	if err := s.enter(); err != nil {
		return err
	}
	defer s.calls.Done()
	ctx, done := endingWith(ctx, lease.model.ctx)
	defer done()

	// The server counts a lease as held until it hears otherwise, so a host
	// that ran far ahead of its stream would make it evict everything.
	if err := l.awaitReleases(ctx, c, 1); err != nil {
		return err
	}
	l.awaitGrace(ctx, c)
	err := l.request(ctx, lease)
	if errors.Is(err, ErrBusy) { // perhaps only by leases that have ended here
		if err = l.giveUp(ctx, func(*grant) bool { return true }); err == nil {
			err = l.request(ctx, lease)
		}
	}
	return err
}

func (l *link) tryAcquire(lease *Lease) bool {
	kept, _ := l.acquireKept(lease)
	return kept
}

// acquireKept serves a lease from kept grants, if they cover it.
func (l *link) acquireKept(lease *Lease) (bool, error) {
	s := l.store
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := lease.consumer.usable(lease.model); err != nil {
		return false, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !lease.isKept() {
		return false, nil
	}
	lease.grants = lease.fewGrants[:0]
	for g := range lease.each {
		kept := lease.consumer.kept[g]
		kept.users++
		lease.grants = append(lease.grants, kept)
	}
	if l.hits[lease.model.attachedAs.Model] += int64(len(lease.groups)); l.stopHits == nil {
		l.stopHits = time.AfterFunc(hitsEvery, l.reportHits).Stop
	}
	lease.list()
	return true, nil
}

// isKept is called with link.mu held.
func (l *Lease) isKept() bool {
	for g := range l.each {
		if l.consumer.kept[g] == nil {
			return false
		}
	}
	return true
}

func (l *link) reportHits() {
	l.mu.Lock()
	hits := l.hits
	if l.stopHits == nil {
		l.mu.Unlock()
		return
	}
	l.stopHits()
	l.hits, l.stopHits = map[uint64]int64{}, nil
	l.mu.Unlock()
	l.notify(wire.Hits, hits)
}

func (l *Lease) use() wire.Use {
	use := wire.Use{Consumer: l.consumer.id, Model: l.model.attachedAs.Model}
	for g := range l.each {
		use.Groups = append(use.Groups, g.place)
	}
	return use
}

func (l *link) hint(ctx context.Context, c *Consumer, m *Model, groups []*prefetch.Group) error {
	hinted := &Lease{consumer: c, model: m, groups: groups} // never granted
	l.store.mu.Lock()
	err := c.usable(m)
	l.store.mu.Unlock()
	l.mu.Lock()
	needless := len(groups) > 0 && hinted.isKept()
	l.mu.Unlock()
	if err != nil || needless {
		return err
	}
	return l.ask(ctx, wire.Hint, hinted.use(), nil)
}

func (l *link) request(ctx context.Context, lease *Lease) error {
	use, ids := lease.use(), make([]uint64, max(len(lease.groups), 1))
	l.mu.Lock()
	for i := range ids {
		l.lastGrant++
		ids[i] = l.lastGrant
	}
	recalls := l.recalls
	l.mu.Unlock()

	var granted wire.Granted
	use.Lease = ids[0]
	err := l.call(ctx, wire.Acquire, use, &granted)
	if err == nil {
		if !granted.Keep {
			ids = ids[:1]
		}
		err = l.bind(ctx, lease, ids, granted.Blocks)
	}
	if err == nil {
		lease.uploaded, lease.read = granted.Uploaded, granted.Read
		err = l.enter(lease, ids, func() bool { return granted.Keep && l.recalls == recalls })
	}
	if err != nil {
		l.notify(wire.Release, ids) // in case they were granted
	}
	return err
}

func (l *link) enter(lease *Lease, ids []uint64, mayKeep func() bool) error {
	c, s := lease.consumer, l.store
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := c.usable(lease.model); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if c.kept == nil {
		c.kept = map[*group]*grant{}
	}
	for i, id := range ids {
		g := &grant{id: id, model: lease.model, consumer: c, users: 1}
		if mayKeep() {
			if group := lease.groups[i].Ref.(*group); c.kept[group] == nil {
				c.kept[group], g.keptFor = g, group
			}
		}
		l.grants[id], lease.grants = g, append(lease.grants, g)
	}
	lease.list()
	return nil
}
