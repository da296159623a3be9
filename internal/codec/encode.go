package codec

import "slices"

// AppendFrame appends raw, elements of d, to dst as a frame. If that would be
// no shorter, or raw is not whole elements within [FrameSize], it appends raw
// itself and reports false.
func AppendFrame(dst, raw []byte, d DType) (_ []byte, packed bool) {
	if len(raw) == 0 || len(raw) > FrameSize || len(raw)%d.Width() != 0 {
		return append(dst, raw...), false
	}
	start := len(dst)
	for strip := range slices.Chunk(raw, d.stripSize()) {
		if dst, packed = appendStrip(dst, strip, d, start+len(raw)); !packed {
			return append(dst[:start], raw...), false
		}
	}
	return dst, true
}

// appendStrip reports false, and appends nothing, unless dst stays shorter than limit.
func appendStrip(dst, raw []byte, d DType, limit int) (_ []byte, fits bool) {
	n := len(raw) / d.Width()
	if short := d.padded(n) - n; short > 0 {
		raw = slices.Concat(raw, make([]byte, short*d.Width()))
	}
	var fractions [maxFractionBytes]byte
	var exponents plane
	d.split(fractions[:], &exponents, raw)
	h := chooseHeader(exponents[:n])
	starts, size := h.offsets(d)
	if len(dst)+size >= limit {
		return dst, false
	}

	dst = slices.Grow(dst, size)
	strip := dst[len(dst):][:size]
	h.put(strip)
	copy(strip[headerSize:starts[0]], fractions[:])
	clear(strip[starts[0]:])
	for level, named := range h.exponents {
		sift(strip[starts[level]:], &exponents, h.counts[level], named)
	}
	d.putUnnamed(strip[starts[levels]:], exponents[:h.counts[levels]])
	return dst[:len(dst)+size], true
}

// chooseHeader gives the commonest exponents to the first level, and so on.
func chooseHeader(exponents []byte) (h header) {
	uses := histogram(exponents)
	// Ranking by one integer breaks ties the same way on every machine: the lower exponent wins.
	var ranked [256]int32
	ranks := ranked[:0]
	for e, n := range uses {
		if n > 0 {
			ranks = append(ranks, -int32(n)<<8|int32(e))
		}
	}
	slices.Sort(ranks)

	h.counts[0] = len(exponents)
	for level := range levels {
		h.counts[level+1] = h.counts[level]
		for code := 0; code < codesPerLevel && len(ranks) > 0; code, ranks = code+1, ranks[1:] {
			e := byte(ranks[0])
			h.exponents[level][code] = e
			h.counts[level+1] -= int(uses[e])
		}
	}
	return h
}

// histogram counts in four tables, since a run of one value would make each increment wait for the last.
func histogram(values []byte) (uses [256]uint16) {
	var tables [4][256]uint32
	for ; len(values) > 4; values = values[4:] {
		tables[0][values[0]]++
		tables[1][values[1]]++
		tables[2][values[2]]++
		tables[3][values[3]]++
	}
	for _, v := range values {
		tables[0][v]++
	}
	for v := range uses {
		uses[v] = uint16(tables[0][v] + tables[1][v] + tables[2][v] + tables[3][v])
	}
	return uses
}

// A coder says what one level does with each exponent.
type coder struct{ code, passes [256]byte }

// namesNone passes every exponent on.
var namesNone = coder{[256]byte(slices.Repeat([]byte{passOn}, 256)), [256]byte(slices.Repeat([]byte{1}, 256))}

// sift writes one level's codes for the first n exponents, and moves those that it passes on to the front.
func sift(codes []byte, exponents *plane, n int, named [codesPerLevel]byte) {
	t := namesNone
	for code, e := range slices.Backward(named[:]) { // an unused code repeats exponent 0, and must not win
		t.code[e], t.passes[e] = byte(code), 0
	}

	// The last byte of codes is filled up with code 0.
	le.PutUint32(exponents[n:], uint32(named[0])*each)
	kept := 0
	for i := range codes[:(n+3)/4] {
		at := wrap(4 * i)
		a, b, c, d := exponents[at], exponents[at+1], exponents[at+2], exponents[at+3]
		codes[i] = t.code[a] | t.code[b]<<2 | t.code[c]<<4 | t.code[d]<<6
		exponents[wrap(kept)] = a
		kept += int(t.passes[a])
		exponents[wrap(kept)] = b
		kept += int(t.passes[b])
		exponents[wrap(kept)] = c
		kept += int(t.passes[c])
		exponents[wrap(kept)] = d
		kept += int(t.passes[d])
	}
}
