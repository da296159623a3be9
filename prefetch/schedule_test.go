package prefetch_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/tierstore/tierstore/prefetch"
)

// matrices has a step for each matrix and norm of a 7.5 GB model.
func matrices(packed bool) (steps []prefetch.Step, bytes int64) {
	const hidden = 4096 * 2
	sizes := slices.Concat([]int64{32000}, slices.Repeat([]int64{1, 4096, 1024, 1024, 4096, 1, 14336, 14336, 14336}, 16), []int64{1, 32000})
	for i, rows := range sizes {
		s := prefetch.Step{Bytes: rows * hidden, Sparse: i == 0}
		if stored := s.Bytes * 67 / 100; packed {
			n := stored/(32<<20) + 1
			s.Parcels = slices.Repeat([]int64{stored / n}, int(n))
		}
		steps, bytes = append(steps, s), bytes+s.Bytes
	}
	return steps, bytes
}

func TestSchedulesUseTheLinkLittle(t *testing.T) {
	for _, c := range []struct {
		packed     bool
		share, max float64 // of the model in the top tier, and of the rest over the link
	}{{false, 0.5, 1.04}, {true, 0.25, 0.62}, {true, 0.5, 0.41}, {true, 1 / 1.4, 0}, {true, 0.75, 0}} {
		steps, bytes := matrices(c.packed)
		top := int64(c.share * float64(bytes))
		s, fits := prefetch.PlanSchedule(steps, prefetch.Budget{Top: top, RAM: bytes}, prefetch.Speeds{})
		t.Logf("%+v: %d over the link, %d moves, in %v", c, s.Link, len(s.Moves), s.Pass)
		if got := float64(s.Link) / float64(bytes-top); !fits || got > c.max {
			t.Errorf("%+v: the link takes %.3f of what does not fit", c, got)
		}
	}
}

func TestCopiesRunBesideTheStepsThatCompute(t *testing.T) {
	steps, bytes := matrices(true)
	budget, half := prefetch.Budget{Top: bytes / 2, RAM: bytes}, len(steps)/2
	lateShare := func() (share float64, link int64) {
		s, _ := prefetch.PlanSchedule(steps, budget, prefetch.Speeds{})
		for _, m := range s.Moves {
			if m.Step >= half {
				share += float64(m.Bytes) / float64(s.Link)
			}
		}
		return share, s.Link
	}
	even, least := lateShare()
	for i := range steps[half:] {
		steps[half+i].Rows = 4096
	}
	if late, link := lateShare(); even > 0.6 || late < 0.8 || link > least*11/10 {
		t.Errorf("the second half streams %.2f of %d bytes, and with rows %.2f of %d", even, least, late, link)
	}
}

func TestWhatFitsRawStaysRaw(t *testing.T) {
	steps, bytes := matrices(true)
	s, fits := prefetch.PlanSchedule(steps, prefetch.Budget{Top: bytes, RAM: bytes}, prefetch.Speeds{})
	if !fits || slices.ContainsFunc(s.Places, func(p prefetch.Place) bool { return p.Residence != prefetch.KeptRaw }) {
		t.Errorf("got %+v", s.Places)
	}
}

func TestASlowDecoderIsLeftOut(t *testing.T) {
	steps, bytes := matrices(true)
	s, _ := prefetch.PlanSchedule(steps, prefetch.Budget{Top: bytes / 2, RAM: bytes}, prefetch.Speeds{Link: 50e9, Decode: 10e9})
	if s.Link < bytes*2/5 {
		t.Errorf("only %d bytes cross the link", s.Link)
	}
}

func TestARefusalSaysWhatWouldDo(t *testing.T) {
	steps, bytes := matrices(true)
	for _, budget := range []prefetch.Budget{{Top: bytes / 100, RAM: bytes}, {Top: bytes / 4, RAM: bytes / 8}} {
		near, fits := prefetch.PlanSchedule(steps, budget, prefetch.Speeds{})
		if _, then := prefetch.PlanSchedule(steps, prefetch.Budget{Top: max(budget.Top, near.Top), RAM: max(budget.RAM, near.RAM)}, prefetch.Speeds{}); fits || !then {
			t.Errorf("%+v fits: %v, and with %d and %d: %v", budget, fits, near.Top, near.RAM, then)
		}
	}
}

// TestNoBytesAreOverwrittenInTheirTurn plays random schedules with a link that is as early as it may be.
func TestNoBytesAreOverwrittenInTheirTurn(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		steps, all := make([]prefetch.Step, 1+random.IntN(24)), int64(0)
		for i := range steps {
			s := prefetch.Step{Bytes: random.Int64N(256 << random.IntN(8)), Fixed: random.IntN(20) == 0, Sparse: random.IntN(20) == 0}
			s.Rows = random.IntN(1 << (seed % 16))
			for n := random.IntN(4); len(s.Parcels) < n && s.Bytes > 0; {
				s.Parcels = append(s.Parcels, s.Bytes*2/3/int64(n)+1)
			}
			steps[i], all = s, all+s.Bytes
		}
		budget := prefetch.Budget{Top: random.Int64N(all + 1), RAM: 2 * all}
		s, fits := prefetch.PlanSchedule(steps, budget, prefetch.Speeds{})
		if fits != (s.Top <= budget.Top && s.RAM <= budget.RAM) {
			t.Fatalf("seed %d: %+v within %+v: %v", seed, s, budget, fits)
		}
		memory := make([]int, s.Top)
		write := func(at, n int64, what int) { copy(memory[at:at+n], slices.Repeat([]int{what}, int(n))) }
		check := func(at, n int64, what int) {
			if slices.ContainsFunc(memory[at:at+n], func(got int) bool { return got != what }) {
				t.Fatalf("seed %d: %d is not at %d in %+v", seed, what, at, s)
			}
		}
		packedSize := func(i int) (n int64) {
			for _, parcel := range steps[i].Parcels {
				n += parcel
			}
			return n
		}
		for i, p := range s.Places {
			switch p.Residence {
			case prefetch.KeptRaw:
				write(p.At, steps[i].Bytes, i)
			case prefetch.KeptPacked:
				write(p.Packed, packedSize(i), i)
			}
		}
		for range 2 {
			issued, taken := 0, 0
			issue := func() {
				for ; issued < len(s.Moves) && s.Moves[issued].After <= taken; issued++ {
					write(s.Moves[issued].At, s.Moves[issued].Bytes, -issued-1)
				}
			}
			for i, p := range s.Places {
				for issue(); taken < len(s.Moves) && s.Moves[taken].Step == i; {
					check(s.Moves[taken].At, s.Moves[taken].Bytes, -taken-1)
					if taken++; p.Residence == prefetch.StreamedPacked {
						issue()
					}
				}
				switch p.Residence {
				case prefetch.KeptRaw:
					check(p.At, steps[i].Bytes, i)
				case prefetch.StreamedRaw:
					check(p.At, steps[i].Bytes, -taken)
				case prefetch.KeptPacked:
					check(p.Packed, packedSize(i), i)
					fallthrough
				case prefetch.StreamedPacked:
					write(p.At, steps[i].Bytes, len(steps))
				}
			}
		}
	}
}
