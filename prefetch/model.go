package prefetch

import (
	"math"
	"slices"
)

// Model is a set of groups that share a priority.
type Model struct {
	policy   *Policy
	level    *level
	blocks   []*Block
	groups   []*Group
	dense    []*Group // in the order declared, the best guess until one is learned
	bytes    int64
	firstUse int64
	lastUse  int64
	used     bool // in some consumer's order
	wanted   bool
	dormant  bool // asleep or removed: not to be fetched ahead
	isSparse bool
}

// Block is the unit of placement. It and Group each fit two cache lines: among
// tens of thousands, a decision's cost is mostly its cache misses.
type Block struct {
	// Ref is the caller's.
	Ref any

	model *Model
	bytes int64
	phase float32 // in [0, 1), evenly spread over any run of blocks
	rank  float32 // within a cycle, lower ranks are streamed and higher ones stay

	claim     *Cursor // fetched ahead for it, and not yet used
	readAhead *Cursor // read into RAM for it, and not yet placed
	wanted    int64   // the scan that last expected it

	usage    // its latest group's, as of its last use
	band     int64
	inQueues [2]int32

	holds    int32
	home     Home
	listed   bool // in the plan being made
	resident bool
	pinned   bool
}

// Group is what a consumer acquires as one.
type Group struct {
	// Ref is the caller's.
	Ref any

	model  *Model
	blocks []*Block
	only   [1]*Block // backs blocks, if there is one
	bytes  int64
	id     uint64

	usage
	gaps  [3]int32 // between its latest uses
	place int32    // in model.dense

	confidence int8
	sparse     bool
	used       bool
	ahead      bool // some of it has been fetched ahead
}

// AddModel adds an empty model of priority zero.
func (p *Policy) AddModel() *Model {
	m := &Model{policy: p, level: p.levelOf(0)}
	p.models = append(p.models, m)
	return m
}

// golden is the step whose multiples fall most evenly on a circle, however many are taken.
const golden = 0.6180339887498949

// AddBlock adds a block that takes the given room.
func (m *Model) AddBlock(bytes int64) *Block {
	p := m.policy
	p.phase = math.Mod(p.phase+golden, 1)
	b := &Block{model: m, bytes: bytes, phase: float32(p.phase)}
	m.blocks = append(m.blocks, b)
	m.bytes += bytes
	if m.active() {
		p.bytes += bytes
	}
	p.absent++
	p.replanSoon()
	return b
}

// Favor makes a new block the last of its cycle to be streamed.
func (b *Block) Favor() { b.rank = math.MaxFloat32 }

// AddGroup adds a group of the model's blocks, which other groups may share.
// A sparse group is one that is chosen by the data, as an expert is.
func (m *Model) AddGroup(blocks []*Block, sparse bool) *Group {
	m.policy.groups++
	g := &Group{model: m, sparse: sparse, id: mix(m.policy.groups), confidence: trusted}
	g.setBlocks(blocks)
	m.groups = append(m.groups, g)
	if m.isSparse = m.isSparse || sparse; !sparse {
		m.policy.denseGroups++
		g.place = int32(len(m.dense))
		m.dense = append(m.dense, g)
	}
	return g
}

func (g *Group) setBlocks(blocks []*Block) {
	if g.blocks, g.bytes = blocks, 0; len(blocks) == 1 {
		g.blocks = append(g.only[:0], blocks[0])
	}
	for _, b := range blocks {
		g.bytes += b.bytes
	}
	for _, b := range blocks {
		// Scaling by the group's size streams as many bytes of a large group as of
		// a small one, which keeps the streaming window small.
		b.rank = max(b.rank, b.phase*float32(g.bytes))
	}
}

// Recut replaces the blocks of a model of which nothing is held, and leaves it as Sleep does. add adds
// the new ones, and returns those of each group in the order of AddGroup. What was learned of the groups stays.
func (m *Model) Recut(add func() [][]*Block) {
	p := m.policy
	m.Sleep()
	p.recent = recentBlocks{}
	p.absent -= len(m.blocks)
	m.blocks, m.bytes = nil, 0
	for i, blocks := range add() {
		g := m.groups[i]
		g.setBlocks(blocks)
		for _, b := range blocks {
			b.setUsage(g.usage)
		}
	}
}

// mix spreads a serial number over 64 bits, so that sums of ids tell sets apart.
func mix(x uint64) uint64 {
	x *= 0x9e3779b97f4a7c15
	x = (x ^ x>>32) * 0xd6e8feb86659fd93
	return x ^ x>>32
}

// SetPriority sets whose blocks go first when room is needed: those of lower priority.
func (m *Model) SetPriority(priority int) {
	old := m.level
	m.level = m.policy.levelOf(priority)
	for _, b := range m.blocks {
		if b.queued {
			old.remove(b)
			m.level.add(b)
		}
	}
	m.policy.leave(old)
	m.policy.replanSoon()
}

// Sleep evicts all of the model that is not held, and stops fetching it ahead
// until it is next acquired or hinted.
func (m *Model) Sleep() {
	p := m.policy
	if m.active() {
		p.bytes -= m.bytes
	}
	m.dormant = true
	for _, c := range p.cursors {
		c.forget(m)
	}
	for _, b := range m.blocks {
		if b.resident && b.holds == 0 {
			p.Drop(b)
		}
		p.rehome(b, Unplanned)
	}
	p.replanSoon()
}

// Asleep reports whether the model is as Sleep left it.
func (m *Model) Asleep() bool { return m.dormant }

// active reports whether the model competes for room: it has been wanted, and has not been put to sleep since.
func (m *Model) active() bool { return m.wanted && !m.dormant }

func (m *Model) activate() {
	if !m.active() {
		m.wanted, m.dormant = true, false
		m.policy.bytes += m.bytes
		m.policy.replanSoon()
	}
}

// EverUsed reports whether any of the model was ever acquired, held or hinted.
func (m *Model) EverUsed() bool { return m.wanted }

// Remove forgets a model of which nothing is held.
func (m *Model) Remove() {
	p := m.policy
	m.Sleep()
	for _, g := range m.groups {
		g.blocks, g.only[0] = nil, nil // histories go on naming the group for a while
	}
	p.denseGroups -= len(m.dense)
	p.recent = recentBlocks{}
	p.absent -= len(m.blocks)
	p.models = slices.DeleteFunc(p.models, func(other *Model) bool { return other == m })
	p.leave(m.level)
	m.blocks, m.groups, m.dense, m.bytes = nil, nil, nil, 0
}

// Bytes returns the room that the block takes.
func (b *Block) Bytes() int64 { return b.bytes }

// Resident reports whether the block has room in the top tier.
func (b *Block) Resident() bool { return b.resident }

// Home returns where the plan wants the block between its uses.
func (b *Block) Home() Home { return b.home }
