package layout

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/nvme"
)

// memoryFile serves spans as package nvme defines them.
type memoryFile []byte

func (f memoryFile) Read(spans ...nvme.Span) error {
	for _, s := range spans {
		if s.Run == 0 {
			copy(s.Dst, f[s.Off:][:len(s.Dst)])
			continue
		}
		if int64(len(s.Dst))%s.Run != 0 {
			return errors.New("a span ends inside a run")
		}
		for row := range int64(len(s.Dst)) / s.Run {
			copy(s.Dst[row*s.Run:], f[s.Off+row*s.Stride:][:s.Run])
		}
	}
	return nil
}

func drawCheckpoint(t *rapid.T) ([]checkpoint.Tensor, []File) {
	tensors := make([]checkpoint.Tensor, rapid.IntRange(1, 8).Draw(t, "tensors"))
	ends := make([]int64, rapid.IntRange(1, 3).Draw(t, "files"))
	// Multiples of the alignment let neighbours be joined.
	length := rapid.OneOf(rapid.Int64Range(0, 20), rapid.Just(int64(16)))
	for i := range tensors {
		file := rapid.IntRange(0, len(ends)-1).Draw(t, "file")
		tensor := checkpoint.Tensor{DType: "U8", File: file, Offset: ends[file], Bytes: 1, Shape: rapid.SliceOfN(length, 1, 3).Draw(t, "shape")}
		for _, n := range tensor.Shape {
			tensor.Bytes *= n
		}
		tensors[i], ends[file] = tensor, ends[file]+tensor.Bytes
	}
	files, random := make([]File, len(ends)), rand.NewChaCha8([32]byte{})
	for i, size := range ends {
		data := make(memoryFile, size)
		_, _ = random.Read(data) // never fails
		files[i] = data
	}
	return tensors, files
}

func drawGroups(t *rapid.T, tensors []checkpoint.Tensor) []Group {
	item := rapid.Custom(func(t *rapid.T) Item {
		it := Item{Tensor: rapid.IntRange(0, len(tensors)-1).Draw(t, "tensor")}
		tensor := tensors[it.Tensor]
		if it.Region = tensor.Whole(); rapid.Bool().Draw(t, "sliced") {
			dim := rapid.IntRange(0, len(tensor.Shape)-1).Draw(t, "dim")
			start := rapid.Int64Range(0, tensor.Shape[dim]).Draw(t, "start")
			var err error
			if it.Region, _, err = tensor.Slice(dim, start, rapid.Int64Range(start, tensor.Shape[dim]).Draw(t, "stop")); err != nil {
				t.Fatal(err)
			}
		}
		return it
	})
	return rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Group {
		return Group{Expert: rapid.Bool().Draw(t, "expert"), Items: rapid.SliceOfN(item, 0, 6).Draw(t, "items")}
	}), 1, 6).Draw(t, "groups")
}

// load reads a group's blocks and no others, in chunks, and returns the memory that its offsets count from.
func load(t *rapid.T, l *Layout, g *Group, files []File, chunk int64) []byte {
	memory := make([]byte, l.DenseSize)
	for _, i := range g.Blocks {
		b := l.Blocks[i]
		if b.Expert != g.Expert || b.Extents.Len() > b.Size || !b.Expert && (b.Offset%l.Granule != 0 || b.Size%l.Granule != 0) {
			t.Fatalf("block %d is %+v", i, b)
		}
		if b.Expert {
			memory = make([]byte, b.Size)
		}
		for r, off := (Reader{b.Extents, files}), int64(0); off < r.Len(); off += chunk {
			if err := r.Read(memory[b.Offset+off:][:min(chunk, r.Len()-off)], off); err != nil {
				t.Fatal(err)
			}
		}
	}
	return memory
}

func TestEveryItemReadsRightForAnyCut(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tensors, files := drawCheckpoint(t)
		l := New(tensors, drawGroups(t, tensors), Alignment<<rapid.IntRange(0, 5).Draw(t, "granule"))
		chunk := rapid.Int64Range(1, 3000).Draw(t, "chunk")
		for _, g := range l.Groups {
			memory := load(t, l, &g, files, chunk)
			for _, it := range g.Items {
				var want []byte
				for row := range it.Region.Rows {
					want = append(want, files[tensors[it.Tensor].File].(memoryFile)[it.Region.Offset+row*it.Region.Stride:][:it.Region.Run]...)
				}
				if it.Offset%Alignment != 0 || !bytes.Equal(memory[it.Offset:][:it.Bytes()], want) {
					t.Fatalf("wrong place or bytes for %+v", it)
				}
			}
		}
	})
}

// stack returns tensors that lie end to end, each in a group of its own.
func stack(sizes ...int64) (tensors []checkpoint.Tensor, groups []Group) {
	var end int64
	for i, size := range sizes {
		tensors, end = append(tensors, checkpoint.Tensor{Offset: end, Bytes: size}), end+size
		groups = append(groups, Group{Items: []Item{{Tensor: i, Region: tensors[i].Whole()}}})
	}
	return tensors, groups
}

func TestATensorInTwoGroupsIsPlacedOnce(t *testing.T) {
	tensors, groups := stack(1024, 1024)
	l := New(tensors, append(groups, Group{Items: slices.Clone(groups[0].Items)}), Alignment)
	if l.DenseSize != 2048 || !slices.Equal(l.Groups[2].Blocks, l.Groups[0].Blocks) {
		t.Errorf("the layout is %+v", l)
	}
}

func TestNeighboursAreReadAsOne(t *testing.T) {
	tensors, groups := stack(256, 512, 100, 256)
	extents := New(tensors, groups, 1<<20).Blocks[0].Extents
	if len(extents) != 2 || extents.Bytes() != 1124 || extents.Len() != 1280 {
		t.Errorf("want one extent up to the gap and one after it: %+v", extents)
	}
}

func TestBlockSize(t *testing.T) {
	const mib = 1 << 20
	for _, c := range []struct {
		groups []int64
		want   int64
	}{
		{nil, 2 * mib},
		{[]int64{1, 1}, 2 * mib},
		{[]int64{100 * mib, 100 * mib}, 8 * mib},
		{[]int64{1, 1, 1, 100 * mib, 100 * mib}, 8 * mib}, // norms do not count
		{[]int64{4000 * mib}, maxBlock},
		{slices.Repeat([]int64{mib}, 16384), 8 * mib}, // not too many blocks
	} {
		t.Run(fmt.Sprint(len(c.groups), " groups"), func(t *testing.T) {
			if _, groups := stack(c.groups...); blockSize(groups, 2*mib) != c.want {
				t.Errorf("got %d, want %d", blockSize(groups, 2*mib), c.want)
			}
		})
	}
}

func TestWidened(t *testing.T) {
	const mib = 1 << 20
	small := slices.Repeat([]int64{36 * mib}, 200)
	for name, c := range map[string]struct {
		groups     []int64
		room, want int64
	}{
		"a quarter":            {small, 1800 * mib, 32 * mib},
		"a tenth":              {small, 720 * mib, 16 * mib},
		"it fits":              {small, 7200 * mib, 0},
		"no larger than ever":  {small, 255 * mib, 0},
		"a group that is most": {append([]int64{1000 * mib}, small...), 1050 * mib, 8 * mib},
	} {
		tensors, groups := stack(c.groups...)
		var got int64
		if wide := New(tensors, groups, 2*mib).Widened(c.room); wide != nil {
			got = wide.BlockSize
		}
		if got != c.want {
			t.Errorf("%s: got blocks of %d, want %d", name, got, c.want)
		}
	}
}
