package tiered

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/vram"
)

const (
	// releaseGrace is how long an acquire waits for the release just before it.
	// If that is reported first, the server has one group's room more to fetch into.
	releaseGrace = 500 * time.Microsecond
	// hitsEvery is how often acquires that needed no call are reported.
	hitsEvery = 250 * time.Millisecond
	// exportBatch is small enough that the server exports one batch while the client imports another.
	exportBatch = 32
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

// acquire is Lease.acquire on a connected store.
func (l *link) acquire(ctx context.Context, lease *Lease) error {
	c, s := lease.consumer, l.store
	if ok, err := l.acquireKept(lease); ok || err != nil {
		return err
	}
	if err := s.enter(); err != nil {
		return err
	}
	defer s.calls.Done()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(lease.model.ctx, func() { cancel(context.Cause(lease.model.ctx)) })()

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

func (l *link) hint(ctx context.Context, hinted *Lease) error {
	l.store.mu.Lock()
	err := hinted.consumer.usable(hinted.model)
	l.store.mu.Unlock()
	l.mu.Lock()
	needless := len(hinted.groups) > 0 && hinted.isKept()
	l.mu.Unlock()
	if err != nil || needless {
		return err
	}
	return l.call(ctx, wire.Hint, hinted.use(), nil)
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

// bind maps a lease's blocks where the server says they are. A block that has
// moved was evicted, so the server has heard that no work here uses its address.
func (l *link) bind(ctx context.Context, lease *Lease, ids []uint64, where []vram.Location) error {
	l.mapping.Lock()
	defer l.mapping.Unlock()
	if err := lease.model.ctx.Err(); err != nil { // its addresses are about to be freed
		return context.Cause(lease.model.ctx)
	}
	if err := l.adopt(ctx, ids, where); err != nil {
		return err
	}
	for group := range lease.each {
		if len(where) < len(group.blocks) {
			return errors.New("the server's answer lacks blocks")
		}
		for i, b := range group.blocks {
			at, err := l.borrower.Bind(b.memory, where[i])
			if err != nil {
				return err
			}
			b.address.Store(uintptr(at))
		}
		where = where[len(group.blocks):]
	}
	return nil
}

// adopt imports the slabs that are new to this process.
func (l *link) adopt(ctx context.Context, leases []uint64, where []vram.Location) error {
	var missing []uint64
	for _, at := range where {
		if !l.borrower.Has(at.Slab) {
			missing = append(missing, at.Slab)
		}
	}
	if len(missing) == 0 {
		return nil
	}
	slices.Sort(missing)
	var adopting errgroup.Group
	adopting.SetLimit(1)
	for batch := range slices.Chunk(slices.Compact(missing), exportBatch) {
		var loans []vram.Loan
		files, err := l.conn.CallForFiles(ctx, wire.Export, wire.ExportParams{Leases: leases, Slabs: batch}, &loans)
		if err != nil {
			return errors.Join(l.explain(err), adopting.Wait())
		}
		adopting.Go(func() (err error) {
			defer closeAll(files)
			for i := range min(len(loans), len(files)) {
				err = errors.Join(err, l.borrower.Adopt(loans[i], files[i]))
			}
			return err
		})
	}
	return adopting.Wait()
}

// release ends a lease's use of its grants, after the work before end, which may be nil.
func (l *link) release(lease *Lease, end *vram.Fence) {
	l.store.mu.Lock()
	lease.unlist()
	l.mu.Lock()
	l.store.mu.Unlock()
	over := lease.grants[:0]
	for _, g := range lease.grants {
		if end != nil {
			g.ends = g.ends.With(end)
		}
		if g.users--; l.finish(g) {
			over = append(over, g)
		}
	}
	l.mu.Unlock()
	for _, g := range over {
		l.report(g)
	}
}

// finish reports whether the grant has just become one to report.
func (l *link) finish(g *grant) bool {
	if g.users > 0 || g.keptFor != nil || g.released != nil {
		return false
	}
	g.released = make(chan struct{})
	delete(l.grants, g.id)
	l.ending = append(l.ending, g)
	return true
}

// report tells the server of a release, once the streams have passed it.
func (l *link) report(g *grant) {
	tell := func() {
		for _, end := range g.ends {
			<-end.Done()
		}
		l.notify(wire.Release, []uint64{g.id})
		l.mu.Lock()
		defer l.mu.Unlock()
		l.ending = slices.DeleteFunc(l.ending, func(other *grant) bool { return other == g })
		close(g.released)
	}
	if slices.ContainsFunc(g.ends, func(f *vram.Fence) bool { return !f.Passed() }) {
		go tell() // Unload waits for g.released
	} else {
		tell()
	}
}

// releasing returns the grants that match and have ended but are not yet reported, oldest first.
func (l *link) releasing(matches func(*grant) bool) []*grant {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.ending), func(g *grant) bool { return !matches(g) })
}

func awaitAll(ctx context.Context, grants []*grant) error {
	for _, g := range grants {
		select {
		case <-g.released:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// awaitReleases waits for all but the newest few releases of a consumer, or of all if it is nil.
func (l *link) awaitReleases(ctx context.Context, c *Consumer, but int) error {
	grants := l.releasing(func(g *grant) bool { return c == nil || g.consumer == c })
	return awaitAll(ctx, grants[:max(len(grants)-but, 0)])
}

func (l *link) awaitGrace(ctx context.Context, c *Consumer) {
	ctx, cancel := context.WithTimeout(ctx, releaseGrace)
	defer cancel()
	_ = l.awaitReleases(ctx, c, 0) // running out of time is the usual end
}

// giveUp stops keeping the grants that match, and waits until those not in use are reported.
func (l *link) giveUp(ctx context.Context, matches func(*grant) bool) error {
	var over []*grant
	l.mu.Lock()
	for _, g := range l.grants {
		if g.keptFor == nil || !matches(g) {
			continue
		}
		delete(g.consumer.kept, g.keptFor)
		if g.keptFor = nil; l.finish(g) {
			over = append(over, g)
		}
	}
	l.mu.Unlock()
	for _, g := range over {
		l.report(g)
	}
	return awaitAll(ctx, l.releasing(matches))
}

// onRecall runs on the connection's reader, so it leaves the work to a goroutine.
func (l *link) onRecall(m *control.Message) {
	var r wire.Recalled
	l.mu.Lock()
	defer l.mu.Unlock()
	if m.Decode(&r) != nil || l.closed {
		return
	}
	if r.Kept {
		l.recalls++ // a grant on its way here was allowed before this
	}
	l.work.Go(func() {
		l.mapping.Lock()
		r.Slabs = slices.DeleteFunc(r.Slabs, func(slab uint64) bool { return l.borrower != nil && l.borrower.Return(slab) != nil })
		l.mapping.Unlock()
		if len(r.Slabs) > 0 {
			l.notify(wire.Returned, wire.Recalled{Slabs: r.Slabs})
		}
		if r.Kept && l.giveUp(l.conn.Context(), func(*grant) bool { return true }) == nil {
			l.notify(wire.Returned, wire.Recalled{Kept: true})
		}
	})
}
