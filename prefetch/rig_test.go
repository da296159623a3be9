package prefetch_test

import (
	"github.com/tierstore/tierstore/prefetch"
)

// rig is a top tier of plain bytes, with a link and a stream that keep time on paper.
type rig struct {
	policy *prefetch.Policy
	cursor *prefetch.Cursor
	budget int64
	used   int64

	uploaded, read int64
	abandoned      int
	inRAM          map[*prefetch.Block]bool

	// Times are in bytes of link. The host is never late, except that it waits at a sync.
	host, link, stream float64
	room               float64 // when the room last freed was last in use
	ready, lastUse     map[*prefetch.Block]float64
	roomOf             map[*prefetch.Block]float64
	members            map[*prefetch.Group][]*prefetch.Block
	late, acquires     int
}

func newRig(top, ram int64) *rig {
	r := &rig{
		budget: top, inRAM: map[*prefetch.Block]bool{}, members: map[*prefetch.Group][]*prefetch.Block{},
		ready: map[*prefetch.Block]float64{}, lastUse: map[*prefetch.Block]float64{}, roomOf: map[*prefetch.Block]float64{},
	}
	r.policy = prefetch.New(prefetch.Budget{Top: top, RAM: ram}, r)
	r.cursor = r.policy.NewCursor(r)
	return r
}

func (r *rig) Evict(b *prefetch.Block) {
	r.used -= b.Bytes()
	r.room = r.lastUse[b]
}

func (r *rig) Rehome(b *prefetch.Block) { r.inRAM[b] = r.inRAM[b] && b.Home() == prefetch.RAM }

func (r *rig) Place(b *prefetch.Block) bool {
	if r.used+b.Bytes() > r.budget {
		return false
	}
	r.used += b.Bytes()
	r.roomOf[b] = r.room
	return true
}

func (r *rig) Fetch(_ *prefetch.Group, b *prefetch.Block, _ bool) {
	r.uploaded += b.Bytes()
	if !r.inRAM[b] {
		r.read += b.Bytes()
	}
	r.inRAM[b] = b.Home() == prefetch.RAM
	r.link = max(r.link, r.host, r.roomOf[b]) + float64(b.Bytes())
	r.ready[b] = r.link
}

func (r *rig) Busy(*prefetch.Block) bool      { return false }
func (r *rig) ReadAhead(*prefetch.Block) bool { return false }
func (r *rig) Abandon(*prefetch.Block)        { r.abandoned++ }

// model adds groups of the given sizes, end to end and cut into blocks as the store does.
func (r *rig) model(block int64, sizes ...int64) (*prefetch.Model, []*prefetch.Group) {
	m := r.policy.AddModel()
	var blocks []*prefetch.Block
	var groups []*prefetch.Group
	var end int64
	for _, size := range sizes {
		first := end / block
		for end += size; int64(len(blocks))*block < end; {
			blocks = append(blocks, m.AddBlock(block))
		}
		g := m.AddGroup(blocks[first:len(blocks):len(blocks)], false)
		groups, r.members[g] = append(groups, g), blocks[first:]
	}
	return m, groups
}

// use acquires the groups together, computes on them and releases them.
func (r *rig) use(compute float64, groups ...*prefetch.Group) {
	if !r.cursor.Acquire(groups) {
		panic("no room")
	}
	r.cursor.Advance()
	start := r.stream
	for _, g := range groups {
		for _, b := range r.members[g] {
			start = max(start, r.ready[b])
		}
	}
	if r.acquires++; start > r.stream {
		r.late++
	}
	r.stream = start + compute
	for _, g := range groups {
		for _, b := range r.members[g] {
			r.lastUse[b] = r.stream
		}
	}
	r.cursor.Release(groups)
	r.cursor.Advance()
}

// passes uses each group in turn n times, and returns what the last pass uploaded.
func (r *rig) passes(n int, compute float64, groups []*prefetch.Group) (uploaded int64) {
	for range n {
		before := r.uploaded
		for _, g := range groups {
			r.use(compute, g)
		}
		r.host, uploaded = r.stream, r.uploaded-before
	}
	return uploaded
}

func repeat(n int, size int64) (sizes []int64) {
	for range n {
		sizes = append(sizes, size)
	}
	return sizes
}
