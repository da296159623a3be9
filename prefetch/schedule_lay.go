package prefetch

import "time"

// lay gives a choice its addresses and its moves.
func (p *planner) lay(c choice) (s Schedule) {
	s.Places = make([]Place, len(p.steps))
	var slot int64
	for i, r := range c.residences {
		step := p.steps[i]
		if s.Places[i].Residence = r; r.packed() {
			slot = max(slot, step.stored(false))
		}
		switch r {
		case KeptRaw:
			s.Places[i].At, s.Top = s.Top, s.Top+step.stored(false)
		case KeptPacked:
			s.Places[i].Packed, s.Top = s.Top, s.Top+step.stored(true)
		default:
			s.RAM += step.stored(r.packed())
		}
	}
	slotAt := s.Top
	ring := ring{start: slotAt + slot, end: slotAt + slot + c.ring}
	s.Top, ring.next = ring.start, ring.start
	for i, r := range c.residences {
		switch place := &s.Places[i]; r {
		case StreamedRaw:
			place.At = ring.add(&s, Move{Step: i, Bytes: p.steps[i].Bytes})
		case StreamedPacked:
			for parcel, bytes := range p.steps[i].Parcels {
				ring.add(&s, Move{Step: i, Parcel: parcel, Bytes: bytes})
			}
			fallthrough
		case KeptPacked:
			place.At = slotAt
		}
	}
	return s
}

// ring lays moves one after another, and begins again when one would pass its end.
type ring struct {
	start, end, next int64
	done             int // the moves that later ones have had to wait for
}

func (r *ring) add(s *Schedule, m Move) (at int64) {
	if r.next+m.Bytes > r.end {
		r.next = r.start
	}
	m.At, r.next = r.next, r.next+aligned(m.Bytes)
	for i := len(s.Moves) - 1; i >= r.done; i-- {
		if earlier := s.Moves[i]; earlier.At < m.At+m.Bytes && m.At < earlier.At+earlier.Bytes {
			r.done = i + 1
		}
	}
	m.After = r.done
	s.Moves, s.Top, s.Link = append(s.Moves, m), max(s.Top, r.next), s.Link+m.Bytes
	return m.At
}

// What a GPU takes beyond the bytes, in seconds.
const (
	launchTime = 3e-6 // of a copy or a kernel
	eventTime  = 4e-6 // for one stream to hear from another
	rowsTime   = 1e-5 // for a kernel that reads RAM
)

// time plays a pass whose caller takes so long for each byte of a step and unit of its effort, and at least reads it.
func (p *planner) time(s *Schedule, perByte float64) time.Duration {
	var now, link float64
	arrivals, taken := make([]float64, 0, len(s.Moves)), 0
	issue := func() {
		for n := len(arrivals); n < len(s.Moves) && s.Moves[n].After <= taken; n++ {
			link = max(link, now+eventTime) + launchTime + float64(s.Moves[n].Bytes)/p.speeds.Link
			arrivals = append(arrivals, link)
		}
	}
	for i, place := range s.Places {
		bytes := float64(p.steps[i].Bytes)
		for issue(); taken < len(s.Moves) && s.Moves[taken].Step == i; {
			now = max(now, arrivals[taken]+eventTime)
			if taken++; place.Residence == StreamedPacked {
				now += launchTime + bytes/float64(len(p.steps[i].Parcels))/p.speeds.Decode
				issue()
			}
		}
		if place.Residence == KeptPacked {
			now += launchTime + bytes/p.speeds.Decode
		}
		if place.Residence == ReadInRAM {
			now += rowsTime
		}
		if !p.steps[i].Sparse {
			now += bytes * max(p.light, p.steps[i].effort()*perByte)
		}
	}
	return time.Duration(now * float64(time.Second))
}
