package codec

import "errors"

// decodeFrame fills dst with the bytes from skip on of the frame that data starts with.
func decodeFrame(dst, data []byte, skip int) error {
	h, err := parseHeader(data)
	if err != nil {
		return err
	}
	if skip+len(dst) > 2*h.counts[0] {
		return errors.New("it asks for more than its frame holds")
	}
	starts, _ := h.offsets()
	exponents, spare := new(plane), new(plane)
	copy(exponents[:h.counts[levels]], data[starts[levels]:])
	for level := levels - 1; level >= 0; level-- {
		codes := data[starts[level]:starts[level+1]]
		if expand(spare, exponents, codes, h.exponents[level]) != h.counts[level+1] {
			return errors.New("its frame's codes disagree with its counts")
		}
		exponents, spare = spare, exponents
	}
	join(dst, data[headerSize:starts[0]], exponents, skip)
	return nil
}

// A quad says how a byte of four codes becomes four exponents, a byte each.
type quad struct {
	named  [codesPerLevel]uint32 // for each code, a 1 in the bytes that have it
	moved  [4]uint32             // for each distance, 0xff in the bytes that lie so far beyond their deeper exponent
	passed uint32
}

var quads = func() (table [256]quad) {
	for codes := range table {
		q := &table[codes]
		for i := range uint32(4) {
			if code := codes >> (2 * i) & 3; code == passOn {
				q.moved[i-q.passed] |= 0xff << (8 * i)
				q.passed++
			} else {
				q.named[code] |= 1 << (8 * i)
			}
		}
	}
	return table
}()

// expand turns one level's codes into exponents, and returns how many it took from the deeper level.
func expand(exponents, deeper *plane, codes []byte, named [codesPerLevel]byte) (taken int) {
	e0, e1, e2 := uint32(named[0]), uint32(named[1]), uint32(named[2])
	for i, b := range codes {
		q, from, to := &quads[b], wrap(taken), wrap(4*i)
		next := le.Uint32(deeper[from : from+4])
		le.PutUint32(exponents[to:to+4], q.named[0]*e0|q.named[1]*e1|q.named[2]*e2|
			next&q.moved[0]|next<<8&q.moved[1]|next<<16&q.moved[2]|next<<24&q.moved[3])
		taken += int(q.passed)
	}
	return taken
}

// join fills dst with the elements' bytes from skip on.
func join(dst, fractions []byte, exponents *plane, skip int) {
	var edge [8]byte
	i := skip / 8 * 4
	if skip%8 != 0 {
		le.PutUint64(edge[:], merge(le.Uint32(fractions[i:]), le.Uint32(exponents[i:])))
		dst, i = dst[copy(dst, edge[skip%8:]):], i+4
	}
	for ; len(dst) > 8; dst, i = dst[8:], i+4 {
		at := wrap(i)
		le.PutUint64(dst, merge(le.Uint32(fractions[at:at+4]), le.Uint32(exponents[at:at+4])))
	}
	if len(dst) > 0 {
		le.PutUint64(edge[:], merge(le.Uint32(fractions[i:]), le.Uint32(exponents[i:])))
		copy(dst, edge[:])
	}
}

// merge makes four elements.
func merge(fractions, exponents uint32) uint64 {
	f := widen(fractions)
	return (f|f<<8)&(0x807f*lanes) | widen(exponents)<<7
}

// widen gives each of four bytes a lane.
func widen(bytes uint32) uint64 {
	v := uint64(bytes)
	v = (v | v<<16) & 0x0000ffff_0000ffff
	return (v | v<<8) & (0xff * lanes)
}
