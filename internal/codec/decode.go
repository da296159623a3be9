package codec

import "errors"

// decodeFrame fills dst with the bytes from skip on of the frame that data starts with.
func decodeFrame(dst, data []byte, d DType, skip int) error {
	for range FrameSize / d.stripSize() {
		h, err := parseHeader(data, d)
		if err != nil {
			return err
		}
		held := h.counts[0] * d.Width()
		if skip+len(dst) <= held {
			return decodeStrip(dst, data, &h, d, skip)
		}
		if held < d.stripSize() {
			break
		}
		if skip < held {
			if err := decodeStrip(dst[:held-skip], data, &h, d, skip); err != nil {
				return err
			}
			dst = dst[held-skip:]
		}
		_, size := h.offsets(d)
		data, skip = data[size:], max(skip-held, 0)
	}
	return errors.New("it asks for more than its frame holds")
}

func decodeStrip(dst, data []byte, h *header, d DType, skip int) error {
	starts, _ := h.offsets(d)
	exponents, spare := new(plane), new(plane)
	d.getUnnamed(exponents[:h.counts[levels]], data[starts[levels]:])
	for level := levels - 1; level >= 0; level-- {
		codes := data[starts[level]:starts[level+1]]
		if expand(spare, exponents, codes, h.exponents[level]) != h.counts[level+1] {
			return errors.New("its frame's codes disagree with its counts")
		}
		exponents, spare = spare, exponents
	}
	fractions, padded := data[headerSize:starts[0]], d.padded(h.counts[0])*d.Width()
	if len(dst) == padded {
		d.join(dst, fractions, exponents)
		return nil
	}
	var whole [FrameSize]byte
	d.join(whole[:padded], fractions, exponents)
	copy(dst, whole[skip:])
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
