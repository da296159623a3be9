package codec

// This file parts elements into fractions, which are their signs and mantissas, and exponents, and joins them again.
//
// All work goes by quads: four elements, a byte each, in one word. Fields narrower than a byte
// share those bytes with the following quads, so that a shift and a mask bring a quad's back.

const (
	// lanes has a 1 in each of the four 16-bit elements that a uint64 holds.
	lanes = 0x0001_0001_0001_0001
	// each has a 1 in each byte of a quad.
	each = 0x01010101
)

// split takes raw elements in whole groups, and fractions that are zero.
func (d DType) split(fractions []byte, exponents *plane, raw []byte) {
	n := len(raw) / d.Width()
	switch d {
	case BF16:
		for i := 0; i < n; i += 4 {
			splitBF16(fractions[i:], exponents, i, le.Uint64(raw[2*i:]))
		}
	case F8E4M3:
		for i := 0; i < n; i += 8 {
			v := le.Uint64(raw[i:])
			nibbles := v&(0x0707*lanes) | v>>4&(0x0808*lanes)
			le.PutUint32(fractions[i/2:], uint32(nibbles|nibbles>>28))
			le.PutUint64(exponents[wrap(i):], v>>3&(0x0f0f*lanes))
		}
	case F16:
		tops, signs := fractions[n:], fractions[n+n/4:]
		for i := 0; i < n; i += 4 {
			v := le.Uint64(raw[2*i:])
			high := narrow(v >> 8 & (0xff * lanes))
			le.PutUint32(fractions[i:], narrow(v&(0xff*lanes)))
			putFields(tops, 2, i, high)
			putFields(signs, 1, i, high>>7)
			le.PutUint32(exponents[wrap(i):], high>>2&(0x1f*each))
		}
	case F32:
		for i := 0; i < n; i += 4 {
			a, b := le.Uint64(raw[4*i:]), le.Uint64(raw[4*i+8:])
			splitBF16(fractions[i:], exponents, i, lowHalves(a>>16)|lowHalves(b>>16)<<32)
			le.PutUint64(fractions[n+2*i:], lowHalves(a)|lowHalves(b)<<32)
		}
	}
}

// join is the reverse of split.
func (d DType) join(raw, fractions []byte, exponents *plane) {
	n := len(raw) / d.Width()
	switch d {
	case BF16:
		for i := 0; i < n; i += 4 {
			le.PutUint64(raw[2*i:], mergeBF16(le.Uint32(fractions[i:]), le.Uint32(exponents[wrap(i):])))
		}
	case F8E4M3:
		for i := 0; i < n; i += 8 {
			word := uint64(le.Uint32(fractions[i/2:]))
			nibbles := word&(0x0f*each) | word&(0xf0*each)<<28
			le.PutUint64(raw[i:], nibbles&(0x0707*lanes)|nibbles<<4&(0x8080*lanes)|le.Uint64(exponents[wrap(i):])<<3&(0x7878*lanes))
		}
	case F16:
		tops, signs := fractions[n:], fractions[n+n/4:]
		for i := 0; i < n; i += 4 {
			high := fields(tops, 2, i) | le.Uint32(exponents[wrap(i):])<<2&(0x7c*each) | fields(signs, 1, i)<<7
			le.PutUint64(raw[2*i:], widen(le.Uint32(fractions[i:]))|widen(high)<<8)
		}
	case F32:
		for i := 0; i < n; i += 4 {
			high, low := mergeBF16(le.Uint32(fractions[i:]), le.Uint32(exponents[wrap(i):])), le.Uint64(fractions[n+2*i:])
			le.PutUint64(raw[4*i:], spreadHalves(low)|spreadHalves(high)<<16)
			le.PutUint64(raw[4*i+8:], spreadHalves(low>>32)|spreadHalves(high>>32)<<16)
		}
	}
}

// splitBF16 parts the quad that starts with element i.
func splitBF16(fractions []byte, exponents *plane, i int, v uint64) {
	le.PutUint32(fractions, narrow(v&(0x7f*lanes)|v>>8&(0x80*lanes)))
	le.PutUint32(exponents[wrap(i):], narrow(v>>7&(0xff*lanes)))
}

func mergeBF16(fractions, exponents uint32) uint64 {
	f := widen(fractions)
	return (f|f<<8)&(0x807f*lanes) | widen(exponents)<<7
}

// putFields adds the low bits of each of a quad's bytes to words. The quad starts with element i.
func putFields(words []byte, bits, i int, quad uint32) {
	word := words[i*bits>>5*wordSize:]
	le.PutUint32(word, le.Uint32(word)|quad&((1<<bits-1)*each)<<(i*bits>>2&7))
}

// fields is the reverse of putFields.
func fields(words []byte, bits, i int) uint32 {
	return le.Uint32(words[i*bits>>5*wordSize:]) >> (i * bits >> 2 & 7) & ((1<<bits - 1) * each)
}

// narrow joins the low bytes of four lanes.
func narrow(v uint64) uint32 {
	v = (v | v>>8) & 0x0000ffff_0000ffff
	return uint32(v | v>>16)
}

// widen gives each of four bytes a lane.
func widen(bytes uint32) uint64 {
	v := uint64(bytes)
	v = (v | v<<16) & 0x0000ffff_0000ffff
	return (v | v<<8) & (0xff * lanes)
}

// lowHalves joins the low halves of two 32-bit elements.
func lowHalves(v uint64) uint64 { return v&0xffff | v>>16&0xffff_0000 }

// spreadHalves is the reverse of lowHalves.
func spreadHalves(v uint64) uint64 { return v&0xffff | v&0xffff_0000<<16 }
