package pack

import (
	"errors"
	"fmt"
	"slices"
	"sort"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/nvme"
)

const (
	parcelAlignment = 256
	// A parcel must have room for any one piece, and its offsets must fit the table.
	minParcel, largestParcel = 32 << 10, 1 << 30
	// worthwhile is the largest share of the raw bytes at which decoding pays.
	worthwhile = 0.97
)

// Image is ranges in packed form: parcels, end to end. It holds only where their
// bytes are to be found. It never changes, and is safe for concurrent use.
type Image struct {
	Parcels []Parcel
	// Partial says that some bytes are plain only because their segment was missing.
	Partial bool

	set    *Set
	parts  [][]part // of each parcel
	stored int64
}

// Parcel locates a parcel in its Image. Off and Len are multiples of 256.
type Parcel struct {
	Off, Len int64
	Pieces   int
}

// Image lays ranges out as parcels of about equal size, and of at most maxParcel
// bytes, which is 32 KiB or more. It reads nothing. It returns nil if a segment
// that it needs is missing, or if the gain would be under 3%.
//
// Beside packed BF16, it does not need the segments of other dtypes. A folder
// of format version 1 lacks them, and may be read-only or full.
func (s *Set) Image(ranges []Range, maxParcel int64) *Image {
	var parts []part
	var raw, cost int64
	for _, r := range ranges {
		parts, raw = s.appendParts(parts, r), raw+r.Len
	}
	im := &Image{set: s}
	hasBF16 := slices.ContainsFunc(parts, func(p part) bool { return p.held != nil && p.run.segment.dtype == codec.BF16 })
	for i := range parts {
		p := &parts[i]
		switch {
		case p.run == nil:
		case p.held == nil && (p.run.segment.dtype == codec.BF16 || !hasBF16):
			return nil
		case p.held == nil:
			p.run, im.Partial = nil, true
		case p.stored() > p.Len: // a little of a frame, such as one expert's scales
			p.run, p.held = nil, nil
		}
		cost, im.stored = cost+p.cost(), im.stored+p.stored()
	}

	limit := min(max(maxParcel, minParcel), largestParcel) &^ (parcelAlignment - 1)
	room := limit - int64(codec.TableSize(0))
	for len(parts) > 0 {
		var taken []part
		taken, parts = takeParts(parts, ceilDiv(cost, ceilDiv(cost, room)), room)
		cost -= im.addParcel(taken)
	}
	if raw == 0 || float64(im.Len()) > worthwhile*float64(raw) {
		return nil
	}
	return im
}

// takeParts takes pieces until they cost goal, or one more would cost over room.
func takeParts(parts []part, goal, room int64) (taken, rest []part) {
	for len(parts) > 0 && goal > 0 {
		p := parts[0]
		costOf := func(pieces int) int64 {
			front, _ := p.cut(pieces)
			return front.cost()
		}
		n := 1 + sort.Search(p.pieces()-1, func(i int) bool { return costOf(i+1) >= goal })
		if costOf(n) > room {
			n--
		}
		if n == 0 {
			break
		}
		front, back := p.cut(n)
		taken, goal, room = append(taken, front), goal-front.cost(), room-front.cost()
		if parts[0] = back; back.Len > 0 {
			break
		}
		parts = parts[1:]
	}
	return taken, parts
}

// addParcel returns what parts cost.
func (im *Image) addParcel(parts []part) (cost int64) {
	parcel := Parcel{Off: im.Len()}
	for _, p := range parts {
		parcel.Pieces, cost = parcel.Pieces+p.pieces(), cost+p.cost()
	}
	parcel.Len = roundUp(int64(codec.TableSize(0))+cost, parcelAlignment)
	im.Parcels, im.parts = append(im.Parcels, parcel), append(im.parts, parts)
	return cost
}

// Len returns where the last parcel ends.
func (im *Image) Len() int64 {
	if len(im.Parcels) == 0 {
		return 0
	}
	last := im.Parcels[len(im.Parcels)-1]
	return last.Off + last.Len
}

// Stored returns how many of the image's bytes come from files. The rest are tables and padding.
func (im *Image) Stored() int64 { return im.stored }

// Read fills dst with the image's bytes from off on. A failure of one of the model's own files is not an [ErrLost].
func (im *Image) Read(dst []byte, off int64) error {
	end := off + int64(len(dst))
	if off < 0 || off > im.Len() || end > im.Len() {
		return fmt.Errorf("%d bytes at offset %d lie outside the packed image's %d bytes", len(dst), off, im.Len())
	}
	for i := im.parcelAt(off); i < len(im.Parcels) && im.Parcels[i].Off < end; i++ {
		if err := im.readParcel(im.Parcels[i], im.parts[i], window{dst, off - im.Parcels[i].Off}); err != nil {
			return err
		}
	}
	return nil
}

// Align returns the best place, at or shortly before off, to end one Read and start the next.
// Anywhere else, both would read and check the bytes around it.
func (im *Image) Align(off int64) int64 {
	i := im.parcelAt(off)
	if i == len(im.Parcels) {
		return off
	}
	at := im.Parcels[i].Off + int64(codec.TableSize(im.Parcels[i].Pieces))
	for _, p := range im.parts[i] {
		if p.run != nil && at <= off && off < at+p.stored() {
			start := int64(p.starts()[0])
			return at + max(p.held.Align(start+off-at)-start, 0)
		}
		at += p.padded()
	}
	return off
}

func (im *Image) parcelAt(off int64) int {
	return sort.Search(len(im.Parcels), func(i int) bool { return im.Parcels[i].Off+im.Parcels[i].Len > off })
}

// A window is the memory that receives a parcel's bytes from off on, which is negative if it starts before them.
type window struct {
	dst []byte
	off int64
}

// over returns the memory for what the window has of [start, end), and how far into them that is.
func (w window) over(start, end int64) (dst []byte, skip int64) {
	from, to := max(start, w.off), min(end, w.off+int64(len(w.dst)))
	if from >= to {
		return nil, 0
	}
	return w.dst[from-w.off : to-w.off], from - start
}

func (w window) zero(start, end int64) {
	dst, _ := w.over(start, end)
	clear(dst)
}

func (im *Image) readParcel(parcel Parcel, parts []part, w window) error {
	at := int64(codec.TableSize(parcel.Pieces))
	if dst, skip := w.over(0, at); dst != nil {
		copy(dst, table(parcel, parts)[skip:])
	}
	// Spans of one source go in one call, which lets neighbours share a read and a checksum.
	var spans []nvme.Span
	for i, p := range parts {
		end, next := at+p.stored(), at+p.padded()
		if dst, skip := w.over(at, end); dst != nil {
			spans = p.appendSpans(spans, dst, skip)
		}
		w.zero(end, next)
		at = next
		if len(spans) > 0 && (i+1 == len(parts) || parts[i+1].held != p.held || parts[i+1].File != p.File) {
			if err := im.set.read(p, spans); err != nil {
				return err
			}
			spans = spans[:0]
		}
	}
	w.zero(at, parcel.Len)
	return nil
}

func table(parcel Parcel, parts []part) []byte {
	size := codec.TableSize(parcel.Pieces)
	pieces, src := make([]codec.Piece, 0, parcel.Pieces), int64(size)
	for _, p := range parts {
		pieces, src = p.appendPieces(pieces, src), src+p.padded()
	}
	return codec.AppendTable(make([]byte, 0, size), pieces, uint32(parcel.Len))
}

// read reads spans of the segment or file that has p's data.
func (s *Set) read(p part, spans []nvme.Span) error {
	if p.run == nil {
		return s.files[p.File].Read(spans...)
	}
	if err := p.held.Read(spans...); err != nil {
		// The cause is left unwrapped: a caller must not take it for damage to the model's own files.
		return errors.Join(fmt.Errorf("%w: %s", ErrLost, err.Error()), s.drop(p.run.segment, p.held))
	}
	return nil
}
