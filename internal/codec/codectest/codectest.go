// Package codectest makes parcels that every decoder must agree on.
package codectest

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"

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

// Cases returns the same cases every time. They hold a few MiB in all.
func Cases() []Case {
	return []Case{
		build("gaussian", func(b *builder) { b.tensor(Gaussian(1, 5*frameElements)) }),
		build("every value in order", func(b *builder) { b.tensor(elements(1<<16, func(i int) int { return i })) }),
		build("every value shuffled", func(b *builder) { b.tensor(elements(1<<16, func(i int) int { return i * 40503 })) }),
		build("every value among weights", sprinkled),
		build("lengths", lengths),
		build("levels", levels),
		build("clipped", clipped),
		build("plain", plain),
	}
}

// Gaussian returns n BF16 weights with a deviation of 0.02.
func Gaussian(seed uint64, n int) []byte {
	random := rand.New(rand.NewPCG(seed, 0))
	return elements(n, func(int) int { return int(math.Float32bits(float32(random.NormFloat64()*0.02)) >> 16) })
}

const frameElements = codec.FrameSize / 2

func elements(n int, value func(i int) int) []byte {
	raw := make([]byte, 0, 2*n)
	for i := range n {
		raw = binary.LittleEndian.AppendUint16(raw, uint16(value(i)))
	}
	return raw
}

// sprinkled spreads the values thinly enough for every frame to gain.
func sprinkled(b *builder) {
	const every = 7
	raw := Gaussian(2, every<<16)
	for i := range 1 << 16 {
		binary.LittleEndian.PutUint16(raw[2*every*i:], uint16(i*40503))
	}
	b.tensor(raw)
}

// lengths end around a byte and a word of codes, a warp's and a block's words, and a frame.
func lengths(b *builder) {
	for _, edge := range []int{2, 16, 32, 48, 64, 68, 80, 512, 4096, frameElements - 16, frameElements, 2 * frameElements} {
		for n := edge - 1; n <= edge+1; n++ {
			b.tensor(Gaussian(uint64(n), n))
		}
	}
}

// levels have ever more exponents in equal use, so that each level fills and overflows in turn.
func levels(b *builder) {
	random := rand.New(rand.NewPCG(3, 0))
	for _, lowest := range []int{0, 120, 243} {
		for exponents := 1; exponents <= 13; exponents++ {
			b.tensor(elements(frameElements-lowest, func(int) int {
				return (lowest+random.IntN(exponents))<<7 | random.Int()&0x807f
			}))
		}
	}
	// Whole words and warps pass every element on, at a frame's start and at its end.
	rare := elements(1024, func(i int) int { return i << 7 })
	common := Gaussian(4, frameElements-1024)
	b.tensor(slices.Concat(rare, common))
	b.tensor(slices.Concat(common, rare))
}

func clipped(b *builder) {
	const size = codec.FrameSize
	frame := b.add(Gaussian(5, frameElements))
	for _, misalign := range []int{0, 1, 2, 8} {
		for _, clip := range [][2]int{
			{0, size}, {0, 0}, {0, 1}, {1, 1}, {3, 2}, {0, 31}, {1, 64}, {2, 62}, {16, 96}, {31, 34}, {32, 33},
			{size/2 - 1, 130}, {256, size - 256}, {size - 33, 33}, {size - 1, 1},
		} {
			b.piece(frame, clip[0], clip[1], misalign)
		}
	}
}

func plain(b *builder) {
	noise := make([]byte, math.MaxUint16)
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
	pieces []codec.Piece
	data   []byte
}

// source is a frame or plain bytes in the builder's data.
type source struct {
	raw   []byte
	at    int
	plain bool
}

func build(name string, fill func(*builder)) Case {
	b := builder{Case: Case{Name: name}}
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

func (b *builder) tensor(raw []byte) {
	for frame := range slices.Chunk(raw, codec.FrameSize) {
		b.piece(b.add(frame), 0, len(frame), 0)
	}
}

func (b *builder) add(raw []byte) source {
	b.data = append(b.data, make([]byte, -len(b.data)&(codec.Alignment-1))...)
	at := len(b.data)
	var packed bool
	b.data, packed = codec.AppendFrame(b.data, raw)
	return source{raw, at, !packed}
}

func (b *builder) piece(s source, skip, n, misalign int) {
	b.gap(misalign)
	b.pieces = append(b.pieces, codec.Piece{
		Dst: uint64(len(b.Want)), Src: uint32(s.at), Skip: uint16(skip), Len: uint16(n), Plain: s.plain,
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
