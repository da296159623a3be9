package prefetch

// Budget is the room that the policy may plan with, in bytes.
type Budget struct {
	Top int64 // the tier that leases point into
	RAM int64 // the tier under it, or zero if there is none
}

// Tiers carries out the decisions that concern no consumer in particular.
// Neither it nor a [Fetcher] may call back into the policy, except to Hold.
type Tiers interface {
	// Evict frees the room that a Fetcher's Place gave b.
	Evict(b *Block)
	// Rehome says that b's Home has changed.
	Rehome(b *Block)
}

// Policy places the blocks of any number of models. It is not safe for concurrent use.
type Policy struct {
	// RAMCost, if set, says what a block takes in RAM, where that is not its size.
	RAMCost func(*Block) int64

	tiers   Tiers
	budget  Budget
	models  []*Model
	cursors []*Cursor
	levels  []*level // by rising priority

	bytes       int64 // of the active models
	absent      int   // blocks that are not resident
	held        int64
	pinned      int64
	groups      uint64 // ever added
	denseGroups int
	phase       float64

	scans  int64
	clock  int64
	pace   pace
	plan   plan
	recent recentBlocks

	spared []*Block // taken out of the queues for one decision
}

// New returns a policy with no models.
func New(budget Budget, tiers Tiers) *Policy { return &Policy{budget: budget, tiers: tiers} }

// SetBudget changes the budget. It evicts nothing: see EvictOne.
func (p *Policy) SetBudget(budget Budget) {
	if budget.RAM < p.budget.RAM {
		for _, c := range p.cursors { // an idle one would sit on its reads for ever
			c.abandon(func(b *Block) bool { return b.readAhead == c })
		}
	}
	p.budget = budget
	p.replan()
}

// Hold keeps b from eviction until the matching Unhold.
func (p *Policy) Hold(b *Block) {
	if b.holds++; b.holds == 1 {
		p.held += b.bytes
	}
}

// Unhold undoes one Hold.
func (p *Policy) Unhold(b *Block) {
	if b.holds--; b.holds == 0 {
		p.held -= b.bytes
		p.requeue(b)
	}
}

// Pin is Hold for a long time: plans leave the block's room out. It does not nest.
func (p *Policy) Pin(b *Block) {
	p.Hold(b)
	b.pinned, p.pinned = true, p.pinned+b.bytes
	p.replanSoon()
}

// Unpin undoes Pin.
func (p *Policy) Unpin(b *Block) {
	p.Unhold(b)
	b.pinned, p.pinned = false, p.pinned-b.bytes
	p.replanSoon()
}

func (b *Block) evictable() bool { return b.resident && b.holds == 0 && b.claim == nil }

// requeue sees that an evictable block is queued. One that is merely held may
// stay until it comes up, which spares a resident group's acquire all heap work.
func (p *Policy) requeue(b *Block) {
	switch {
	case b.evictable() && !b.queued:
		b.model.level.add(b)
	case !b.resident && b.queued:
		b.model.level.remove(b)
	}
}

// Drop evicts a resident block, even a held one, as after a failed fetch.
func (p *Policy) Drop(b *Block) {
	b.resident = false
	p.absent++
	if b.claim != nil {
		b.claim.unclaim(b)
	}
	p.requeue(b)
	p.tiers.Evict(b)
}

// EvictOne evicts the block that is least worth its room, or reports that all are held.
func (p *Policy) EvictOne() bool {
	victim := p.furthest()
	if victim == nil {
		victim = p.lastClaimed(func(*Block) bool { return true })
	}
	if victim != nil {
		p.Drop(victim)
	}
	return victim != nil
}

// lastClaimed returns a matching block that was fetched ahead, the one needed last.
func (p *Policy) lastClaimed(matches func(*Block) bool) *Block {
	for _, c := range p.cursors {
		for i := len(c.claims) - 1; i >= 0; i-- {
			if b := c.claims[i]; b.claim == c && b.holds == 0 && matches(b) {
				return b
			}
		}
	}
	return nil
}

// busyLookahead is how many victims are passed over because another consumer's work is still using them.
const busyLookahead = 64

// place finds room for b. A fetch ahead leaves alone whatever a cursor expects to need soon.
func (p *Policy) place(b *Block, f Fetcher, ahead bool) bool {
	if own, ok := f.(bounded); ok && !p.makeWay(b, own, ahead) && ahead {
		return false
	}
	defer p.restoreSpared()
	var busy []*Block
	for !f.Place(b) {
		switch victim := p.furthest(); {
		case victim == nil && len(busy) > 0:
			p.Drop(busy[0])
			busy = busy[1:]
		case victim == nil:
			if ahead || !p.EvictOne() {
				return false
			}
		case ahead && p.expected(victim):
			p.spare(victim)
		case len(busy) < busyLookahead && f.Busy(victim):
			p.spare(victim)
			busy = append(busy, victim)
		default:
			p.Drop(victim)
		}
	}
	b.resident = true
	p.absent--
	if b.readAhead != nil {
		b.readAhead.readBytes -= b.bytes
		b.readAhead = nil
	}
	return true
}

// makeWay evicts a bounded consumer's own blocks until b is within its bound, and reports whether it is.
func (p *Policy) makeWay(b *Block, f bounded, ahead bool) bool {
	defer p.restoreSpared()
	for f.Exceeds(b) {
		victim := p.furthest()
		if victim == nil && !ahead {
			victim = p.lastClaimed(f.Owns)
		}
		switch {
		case victim == nil:
			return false
		case !f.Owns(victim), ahead && p.expected(victim):
			p.spare(victim)
		default:
			p.Drop(victim)
		}
	}
	return true
}

func (p *Policy) spare(b *Block) {
	b.model.level.remove(b)
	p.spared = append(p.spared, b)
}

func (p *Policy) restoreSpared() {
	for _, b := range p.spared {
		p.requeue(b)
	}
	clear(p.spared)
	p.spared = p.spared[:0]
}
