package codec_test

import (
	"bytes"
	"cmp"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/codec/codectest"
)

func into(memory []byte) func(uint64, int) []byte {
	return func(off uint64, n int) []byte {
		if size := uint64(len(memory)); off > size || uint64(n) > size-off {
			return nil
		}
		return memory[off:][:n]
	}
}

// parcelOf returns a parcel of one piece, whose Src counts from the data's start.
func parcelOf(p codec.Piece, data []byte) []byte {
	table := codec.TableSize(1)
	p.Src += uint32(table)
	return append(codec.AppendTable(nil, []codec.Piece{p}, uint32(table+len(data))), data...)
}

func TestCases(t *testing.T) {
	for _, c := range codectest.Cases() {
		got := untouched(len(c.Want))
		if err := codec.DecodeParcel(c.Parcel, c.Pieces, into(got)); err != nil || !bytes.Equal(got, c.Want) {
			t.Errorf("%s: wrong bytes, error %v", c.Name, err)
		}
		switch _, kind, _ := strings.Cut(c.Name, ": "); cmp.Or(kind, c.Name) {
		case "plain", "every value shuffled":
			if c.Packed != 0 {
				t.Errorf("%s: %d pieces are packed", c.Name, c.Packed)
			}
		case "lengths": // the shortest cannot gain
		default:
			if c.Packed != c.Pieces {
				t.Errorf("%s: only %d of %d pieces are packed", c.Name, c.Packed, c.Pieces)
			}
		}
	}
}

func TestGaussianWeightsShrink(t *testing.T) {
	for d, most := range map[codec.DType]float64{codec.BF16: 0.68, codec.F8E4M3: 0.85, codec.F16: 0.865, codec.F32: 0.84} {
		frame, _ := codec.AppendFrame(nil, codectest.Weights(d, 1, codec.FrameSize/d.Width()), d)
		if share := float64(len(frame)) / codec.FrameSize; share > most {
			t.Errorf("%s packed to %.3f", d, share)
		}
	}
}

func TestRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		d := rapid.SampledFrom(codec.Packed.DTypes).Draw(t, "dtype")
		palette := rapid.SliceOfN(rapid.SliceOfN(rapid.Byte(), d.Width(), d.Width()), 1, 20).Draw(t, "palette")
		var raw []byte
		for _, v := range rapid.SliceOfN(rapid.SampledFrom(palette), 1, 300).Draw(t, "values") {
			raw = append(raw, v...)
		}
		raw = bytes.Repeat(raw, rapid.IntRange(1, codec.FrameSize/len(raw)).Draw(t, "repeats"))
		skip := rapid.IntRange(0, len(raw)-1).Draw(t, "skip")
		n := rapid.IntRange(0, len(raw)-skip).Draw(t, "len")

		data, packed := codec.AppendFrame(nil, raw, d)
		if packed != (len(data) < len(raw)) || len(data) > len(raw) {
			t.Fatalf("%d bytes became %d, packed: %t", len(raw), len(data), packed)
		}
		if again, _ := codec.AppendFrame(bytes.Repeat([]byte{0xff}, len(raw))[:0], raw, d); !bytes.Equal(again, data) {
			t.Fatal("the frame depends on what its buffer held")
		}
		got := make([]byte, n)
		err := codec.DecodeParcel(parcelOf(codec.Piece{Skip: uint16(skip), Len: uint16(n), DType: d, Plain: !packed}, data), 1, into(got))
		if err != nil || !bytes.Equal(got, raw[skip:skip+n]) {
			t.Fatalf("wrong bytes, error %v", err)
		}
	})
}

func TestBadParcels(t *testing.T) {
	frame, _ := codec.AppendFrame(nil, codectest.Gaussian(1, 256), codec.BF16)
	strips, _ := codec.AppendFrame(nil, codectest.Weights(codec.F8E4M3, 1, 8192+256), codec.F8E4M3)
	short, _ := codec.AppendFrame(nil, codectest.Weights(codec.F8E4M3, 1, 500), codec.F8E4M3)
	full, _ := codec.AppendFrame(nil, codectest.Gaussian(1, 8192), codec.BF16)
	with := func(at int, b byte) []byte { return slices.Concat(frame[:at], []byte{b}, frame[at+1:]) }
	whole := codec.Piece{Len: 512}
	for _, c := range []struct {
		want   string
		parcel []byte
	}{
		{"cannot hold", make([]byte, 31)},
		{"was cut", parcelOf(whole, frame)[:100]},
		{"outside the destination", parcelOf(codec.Piece{Dst: 1, Len: 512}, frame)},
		{"not aligned", parcelOf(codec.Piece{Src: 8}, frame)},
		{"more than its frame", parcelOf(codec.Piece{Skip: 1, Len: 512}, frame)},
		{"past the parcel's end", parcelOf(whole, frame[:len(frame)-16])},
		{"past the parcel's end", parcelOf(codec.Piece{Src: 1 << 31}, frame)},
		{"past the parcel's end", parcelOf(codec.Piece{Len: 512, Plain: true}, frame)},
		{"more than its frame", parcelOf(codec.Piece{Skip: 8000, Len: 512, DType: codec.F8E4M3}, strips)},
		{"more than its frame", parcelOf(codec.Piece{Len: 512, DType: codec.F8E4M3}, slices.Concat(short, short))},
		{"past the parcel's end", parcelOf(codec.Piece{Skip: 8000, Len: 400, DType: codec.F8E4M3}, strips[:len(strips)-16])},
		{"impossible", parcelOf(codec.Piece{Len: 512, DType: codec.F32}, slices.Concat(full, full, full))},
		{"impossible", parcelOf(whole, with(15, 0xff))},
		{"disagree", parcelOf(whole, with(16+256, 0xff))},
	} {
		if err := codec.DecodeParcel(c.parcel, 1, into(make([]byte, 512))); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

func FuzzDecodeParcel(f *testing.F) {
	for _, d := range codec.Packed.DTypes {
		for _, n := range []int{4, 400, 1000, 8400} {
			data, packed := codec.AppendFrame(nil, codectest.Weights(d, 1, n/d.Width()), d)
			f.Add(parcelOf(codec.Piece{Skip: 1, Len: uint16(n - 1), DType: d, Plain: !packed}, data), 1)
		}
	}
	f.Fuzz(func(t *testing.T, parcel []byte, pieces int) {
		var beyond [][]byte
		_ = codec.DecodeParcel(slices.Clip(parcel), pieces, func(_ uint64, n int) []byte {
			dst := make([]byte, n+8)
			beyond = append(beyond, dst[n:])
			return dst
		})
		for _, b := range beyond {
			if [8]byte(b) != [8]byte{} {
				t.Fatal("wrote beyond a piece")
			}
		}
	})
}

// FuzzRoundTrip lays any bytes over weights, which keep the frame worth packing.
func FuzzRoundTrip(f *testing.F) {
	var weights [][]byte
	for _, d := range codec.Packed.DTypes {
		weights = append(weights, codectest.Weights(d, 1, codec.FrameSize/d.Width()))
		f.Add(uint8(d), []byte{0xff, 0xff, 0xff, 0x7f, 0, 0, 0, 0x80}, uint16(8188), uint16(8999), uint16(3))
	}
	f.Fuzz(func(t *testing.T, dtype uint8, patch []byte, at, size, skip uint16) {
		d := codec.DType(int(dtype) % len(weights))
		raw := slices.Clone(weights[d][:1+size%codec.FrameSize])
		copy(raw[int(at)%len(raw):], patch)
		data, packed := codec.AppendFrame(nil, raw, d)
		skip %= uint16(len(raw))
		got := make([]byte, len(raw[skip:]))
		err := codec.DecodeParcel(parcelOf(codec.Piece{Skip: skip, Len: uint16(len(got)), DType: d, Plain: !packed}, data), 1, into(got))
		if err != nil || len(data) > len(raw) || !bytes.Equal(got, raw[skip:]) {
			t.Fatalf("%d bytes became %d, or wrong ones; error %v", len(raw), len(data), err)
		}
	})
}

func BenchmarkEncode(b *testing.B) {
	for _, d := range codec.Packed.DTypes {
		b.Run(d.String(), func(b *testing.B) {
			raw, frame := codectest.Weights(d, 1, 1<<19), make([]byte, 0, codec.FrameSize)
			b.SetBytes(int64(len(raw)))
			for b.Loop() {
				for part := range slices.Chunk(raw, codec.FrameSize) {
					codec.AppendFrame(frame, part, d)
				}
			}
		})
	}
}

func BenchmarkDecode(b *testing.B) {
	for _, c := range codectest.Cases() {
		if dtype, ok := strings.CutSuffix(c.Name, ": gaussian"); ok {
			b.Run(dtype, func(b *testing.B) {
				dst := into(make([]byte, len(c.Want)))
				b.SetBytes(int64(c.Pieces) * codec.FrameSize)
				for b.Loop() {
					if err := codec.DecodeParcel(c.Parcel, c.Pieces, dst); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
