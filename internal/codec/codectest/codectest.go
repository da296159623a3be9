// Package codectest makes parcels that every decoder must agree on.
package codectest

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/codec"
)

// Untouched is what a destination must be filled with before a Case is decoded into it.
const Untouched = 0xa5

// Case is a parcel and what it decodes to.
type Case struct {
	Name   string
	Parcel []byte
	Pieces int
	Packed int    // how many of the pieces are of frames
	Want   []byte // all of the destination, with Untouched around the pieces
}

// Cases returns the same cases every time. Each holds a few MiB at most.
func Cases() []Case {
	cases := []Case{build("plain", codec.BF16, plain), build("every dtype in turn", codec.BF16, inTurn)}
	for _, d := range codec.Packed.DTypes {
		add := func(name string, fill func(*builder)) { cases = append(cases, build(d.String()+": "+name, d, fill)) }
		add("gaussian", func(b *builder) { b.tensor(Weights(d, 1, 5*b.frameElements())) })
		add("every value shuffled", func(b *builder) { b.tensor(elements(d, 1<<16, scrambled)) })
		add("every value among weights", sprinkled)
		add("lengths", lengths)
		add("levels", levels)
		add("clipped", clipped)
	}
	return cases
}

// The bits of each dtype's fields.
var (
	exponentBits = [...]int{codec.BF16: 8, codec.F8E4M3: 4, codec.F16: 5, codec.F32: 8}
	mantissaBits = [...]int{codec.BF16: 7, codec.F8E4M3: 3, codec.F16: 10, codec.F32: 23}
)

// Gaussian returns n BF16 weights with a deviation of 0.02.
func Gaussian(seed uint64, n int) []byte { return Weights(codec.BF16, seed, n) }

// Weights is [Gaussian] for any dtype. Those of F8_E4M3 are scaled as in a block.
func Weights(d codec.DType, seed uint64, n int) []byte {
	random := rand.New(rand.NewPCG(seed, 0))
	return elements(d, n, func(int) uint32 {
		x := random.NormFloat64() * 0.02
		switch d {
		case codec.F8E4M3:
			return synth.Narrow(max(-448, min(x/0.02*synth.FP8Deviation, 448)), 4, 3)
		case codec.F16:
			return synth.Narrow(x, 5, 10)
		default:
			return math.Float32bits(float32(x)) >> (32 - 8*d.Width())
		}
	})
}

func elements(d codec.DType, n int, value func(i int) uint32) []byte {
	raw := make([]byte, 0, d.Width()*n+4)
	for i := range n {
		raw = binary.LittleEndian.AppendUint32(raw, value(i))[:d.Width()*(i+1)]
	}
	return raw
}

// scrambled gives each half every value, as i goes through 65,536.
func scrambled(i int) uint32 { return uint32(uint16(i*40503)) | uint32(i*25033)<<16 }

// sprinkled spreads the values thinly enough for every frame to gain.
func sprinkled(b *builder) {
	width, count, every := b.dtype.Width(), 1<<16, 7
	switch b.dtype {
	case codec.F8E4M3:
		count, every = 1<<12, 17
	case codec.F16:
		every = 11
	}
	raw := Weights(b.dtype, 2, every*count)
	for i := range count {
		copy(raw[width*every*i:], elements(b.dtype, 1, func(int) uint32 { return scrambled(i) }))
	}
	b.tensor(raw)
}

// lengths end around a byte and a word of codes, a group of fractions, a warp's and a block's words, a strip and a frame.
func lengths(b *builder) {
	frame := b.frameElements()
	for _, edge := range []int{2, 16, 32, 48, 64, 68, 80, 264, 512, 2048, frame / 2, frame/2 + 48, frame - 16, frame, 2 * frame} {
		for n := edge - 1; n <= edge+1; n++ {
			b.tensor(Weights(b.dtype, uint64(n), n))
		}
	}
}

// levels have ever more exponents in use, so that each level fills and overflows in turn.
func levels(b *builder) {
	d, frame, random := b.dtype, b.frameElements(), rand.New(rand.NewPCG(3, 0))
	all, shift := 1<<exponentBits[d], mantissaBits[d]
	for _, lowest := range []int{0, all/2 - 7, all - 13} {
		for exponents := 1; exponents <= 13; exponents++ {
			b.tensor(elements(d, frame-lowest, func(int) uint32 {
				exponent := random.IntN(exponents)
				if all < 256 && random.IntN(3) > 0 { // in equal use, they would not gain
					exponent %= 3
				}
				return uint32(lowest+exponent)<<shift | random.Uint32()&^(uint32(all-1)<<shift)
			}))
		}
	}
	// Whole words and warps pass every element on, at a frame's start and at its end.
	rare := elements(d, frame/8, func(i int) uint32 {
		if all < 256 {
			return uint32(i%4) << shift
		}
		return uint32(i) << shift
	})
	common := Weights(d, 4, frame-frame/8)
	b.tensor(slices.Concat(rare, common))
	b.tensor(slices.Concat(common, rare))
}

func clipped(b *builder) {
	const size, half = codec.FrameSize, codec.FrameSize / 2
	frame := b.add(Weights(b.dtype, 5, b.frameElements()))
	for _, misalign := range []int{0, 1, 2, 8} {
		for _, clip := range [][2]int{
			{0, size}, {0, 0}, {0, 1}, {1, 1}, {3, 2}, {0, 31}, {1, 64}, {2, 62}, {16, 96}, {31, 34}, {32, 33},
			{0, half}, {0, half + 1}, {half - 1, 130}, {half, half}, {half + 1, 40}, {256, size - 256}, {size - 33, 33}, {size - 1, 1},
		} {
			b.piece(frame, clip[0], clip[1], misalign)
		}
	}
}

func inTurn(b *builder) {
	for _, b.dtype = range slices.Concat(codec.Packed.DTypes, codec.Packed.DTypes) {
		b.tensor(Weights(b.dtype, 6, b.frameElements()+1001))
	}
}

func plain(b *builder) {
	noise := make([]byte, codec.FrameSize-1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise) // it cannot fail
	data := b.add(noise)
	b.piece(data, 0, len(noise), 0)
	for _, n := range []int{0, 1, 15, 16, 17, 4097} {
		for _, skip := range []int{0, 1, 16} {
			b.piece(data, skip, n, 0)
			b.piece(data, skip, n, 3)
		}
	}
	// The last piece's data is not aligned, and ends where the parcel does.
	b.piece(source{noise[len(noise)-7:], data.at + len(noise) - 7, true}, 0, 7, 0)
}

type builder struct {
	Case
	dtype  codec.DType
	pieces []codec.Piece
	data   []byte
}

// source is a frame or plain bytes in the builder's data.
type source struct {
	raw   []byte
	at    int
	plain bool
}

func build(name string, d codec.DType, fill func(*builder)) Case {
	b := builder{Case: Case{Name: name}, dtype: d}
	fill(&b)
	b.gap(0)
	b.Pieces = len(b.pieces)
	table := codec.TableSize(b.Pieces)
	for i := range b.pieces {
		b.pieces[i].Src += uint32(table)
	}
	b.Parcel = append(codec.AppendTable(nil, b.pieces, uint32(table+len(b.data))), b.data...)
	return b.Case
}

func (b *builder) frameElements() int { return codec.FrameSize / b.dtype.Width() }

func (b *builder) tensor(raw []byte) {
	for frame := range slices.Chunk(raw, codec.FrameSize) {
		b.piece(b.add(frame), 0, len(frame), 0)
	}
}

func (b *builder) add(raw []byte) source {
	b.data = append(b.data, make([]byte, -len(b.data)&(codec.Alignment-1))...)
	at := len(b.data)
	var packed bool
	b.data, packed = codec.AppendFrame(b.data, raw, b.dtype)
	return source{raw, at, !packed}
}

func (b *builder) piece(s source, skip, n, misalign int) {
	b.gap(misalign)
	b.pieces = append(b.pieces, codec.Piece{
		Dst: uint64(len(b.Want)), Src: uint32(s.at), Skip: uint16(skip), Len: uint16(n), DType: b.dtype, Plain: s.plain,
	})
	b.Want = append(b.Want, s.raw[skip:skip+n]...)
	if !s.plain {
		b.Packed++
	}
}

// gap leaves bytes that a stray store would spoil.
func (b *builder) gap(misalign int) {
	b.Want = append(b.Want, bytes.Repeat([]byte{Untouched}, 32+-len(b.Want)&15+misalign)...)
}
