package prefetch

import (
	"cmp"
	"slices"
	"time"

	"github.com/tierstore/tierstore/internal/size"
)

// Step is one group of a pass whose order is fixed.
type Step struct {
	Bytes int64
	// Parcels are the sizes of its packed form's parts, each of which decodes by itself. Nil means that it has none.
	Parcels []int64
	// Fixed keeps it readable at any time: raw in the top tier, or in RAM if it is sparse.
	Fixed bool
	// Sparse lets it stay in RAM and be read there, since a pass reads only a few of its rows.
	Sparse bool
	// Rows is how many rows its kernels multiply with it, such as the tokens of a batch. Zero stands for few.
	Rows int
}

// ridge is about how many rows an H100 multiplies with a matrix in the time that it takes to read it.
const ridge = 256

// effort returns how long the step's kernels take, as a multiple of reading it once.
func (s Step) effort() float64 { return max(float64(s.Rows)/ridge, 1) }

// Speeds are in bytes a second: of the link, and of the decoder's output. Zero stands for PCIe 5 and an H100.
type Speeds struct{ Link, Decode float64 }

// Residence is where a step's bytes are between its turns.
type Residence uint8

// A step that is not raw in the top tier, or in RAM, has its bytes only in its turn.
const (
	KeptRaw Residence = iota
	KeptPacked
	StreamedRaw
	StreamedPacked
	ReadInRAM
)

// Schedule places a pass in one range of the top tier: what is kept there, then a
// slot that each packed step is decoded into, and then a ring that the link fills.
type Schedule struct {
	Places []Place // of each step
	Moves  []Move  // in order

	Top, RAM int64         // what it takes of each tier
	Link     int64         // what crosses the link in a pass
	Pass     time.Duration // what a pass takes, if its kernels only read the weights once
}

// Place says where in the range a step is.
type Place struct {
	Residence Residence
	At        int64 // in its turn, unless it is read in RAM
	Packed    int64 // for life, if it is kept packed
}

// Move is one copy from RAM into the ring: all of a raw step, or one parcel.
type Move struct {
	Step, Parcel int
	At, Bytes    int64
	// After is how many moves must be done with before this one may begin. A parcel
	// is done with once it is decoded, and a raw step once the next one begins.
	After int
}

// PlanSchedule returns the fastest schedule that it finds within the budget. If there
// is none it reports false, and returns the one that comes nearest.
//
// How long the caller computes is unknown. So it minimises the sum of two passes: one whose
// kernels only read the weights, and one whose kernels together take as long as the link, shared
// among the steps by their rows. What fits without the link never uses it.
func PlanSchedule(steps []Step, budget Budget, speeds Speeds) (best Schedule, fits bool) {
	p := newPlanner(steps, budget, speeds)
	var least [4]float64
	for i, shape := range p.shapes() {
		s := p.lay(p.choose(shape))
		s.Pass = p.time(&s, 0)
		score := [4]float64{float64(max(s.Top-budget.Top, 0)), float64(max(s.RAM-budget.RAM, 0)), float64(min(s.Link, 1)), float64(s.Pass + p.time(&s, p.heavy))}
		if i == 0 || slices.Compare(score[:], least[:]) < 0 {
			best, least = s, score
		}
	}
	return best, least[0]+least[1] == 0
}

type planner struct {
	steps        []Step
	budget       Budget
	speeds       Speeds
	tiny         int64   // a step up to this size is not worth a copy or a launch
	light, heavy float64 // the caller's seconds for each byte: at least, and for each unit of effort
}

func newPlanner(steps []Step, budget Budget, speeds Speeds) *planner {
	p := &planner{steps: steps, budget: budget, speeds: Speeds{cmp.Or(speeds.Link, 50e9), cmp.Or(speeds.Decode, 1500e9)}}
	var sizes []int64
	var least int64
	var work float64
	for _, s := range steps {
		sizes, work, least = append(sizes, s.Bytes), work+float64(s.Bytes)*s.effort(), least+s.stored(len(s.Parcels) > 0)
	}
	p.tiny = size.Typical(sizes) / 1024
	p.light = 1 / (2 * p.speeds.Decode) // the decoder also writes what it reads
	p.heavy = float64(least-budget.Top) / p.speeds.Link / max(work, 1)
	return p
}

// shape is what a search tries. All else follows from it.
type shape struct {
	slot  int64   // no larger step is packed
	move  int64   // no step with a larger move is streamed
	depth float64 // of the ring, in such moves
	inRAM bool    // the sparse steps stay there
	paced bool    // more streams where the effort is greater
}

func (p *planner) shapes() (shapes []shape) {
	var packable []int64
	sparse := []bool{false}
	for _, s := range p.steps {
		if len(s.Parcels) > 0 && !s.Fixed {
			packable = append(packable, s.Bytes)
		}
		if s.Sparse && len(sparse) == 1 {
			sparse = append(sparse, true)
		}
	}
	for _, inRAM := range sparse {
		for _, slot := range append([]int64{0}, fewOf(packable)...) {
			moves := make([]int64, len(p.steps))
			for i, s := range p.steps {
				moves[i] = s.largestMove(p.packs(s, slot))
			}
			for _, move := range fewOf(append(moves, 0)) {
				for _, depth := range []float64{1, 1.5, 2, 2.5, 3, 4, 6} {
					shapes = append(shapes, shape{slot: slot, move: move, depth: depth, inRAM: inRAM})
				}
			}
		}
	}
	if slices.ContainsFunc(p.steps, func(s Step) bool { return s.effort() > 1 }) {
		for _, sh := range shapes {
			sh.paced = true
			shapes = append(shapes, sh)
		}
	}
	return shapes
}

// fewOf returns the largest few sizes, and a few of the rest.
func fewOf(sizes []int64) (few []int64) {
	slices.Sort(sizes)
	sizes = slices.Compact(sizes)
	for i, n := range sizes {
		if i >= len(sizes)-4 || i%(len(sizes)/4+1) == 0 {
			few = append(few, n)
		}
	}
	return few
}

func (p *planner) packs(s Step, slot int64) bool {
	return len(s.Parcels) > 0 && !s.Fixed && s.Bytes <= slot && s.Bytes > p.tiny
}

// alignment is that of everything in the range.
const alignment = 256

func aligned(n int64) int64 { return (n + alignment - 1) / alignment * alignment }

// stored returns what the step takes in either form.
func (s Step) stored(packed bool) (bytes int64) {
	if !packed {
		return aligned(s.Bytes)
	}
	for _, n := range s.Parcels {
		bytes += aligned(n)
	}
	return bytes
}

func (s Step) largestMove(packed bool) int64 {
	if packed {
		return aligned(slices.Max(s.Parcels))
	}
	return aligned(s.Bytes)
}
