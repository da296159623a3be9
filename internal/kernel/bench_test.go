package kernel

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/codec/codectest"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
)

// gaussianParcel returns a parcel of so many frames of weights, each with its own place in memory.
func gaussianParcel(d codec.DType, frames int) []byte {
	var kinds [][]byte
	for raw := range slices.Chunk(codectest.Weights(d, 1, 64*codec.FrameSize/d.Width()), codec.FrameSize) {
		frame, _ := codec.AppendFrame(nil, raw, d)
		kinds = append(kinds, frame)
	}
	var data []byte
	pieces := make([]codec.Piece, frames)
	for i := range pieces {
		pieces[i] = codec.Piece{Dst: uint64(i * codec.FrameSize), Src: uint32(codec.TableSize(frames) + len(data)), Len: codec.FrameSize, DType: d}
		data = append(data, kinds[i%len(kinds)]...)
	}
	return append(codec.AppendTable(nil, pieces, uint32(codec.TableSize(frames)+len(data))), data...)
}

// timeOn returns the median time of some work on the device, over batches of it.
func (g gpu) timeOn(b testing.TB, queue func(i int) error) time.Duration {
	const batch = 24
	times := make([]time.Duration, 7)
	for i := range times {
		began := time.Now()
		for j := range batch {
			must(b, queue(j))
		}
		must(b, g.Sync(g.stream))
		times[i] = time.Since(began) / batch
	}
	slices.Sort(times)
	return times[len(times)/2]
}

// BenchmarkGPUDecoder sets the decoder beside a copy within the device that writes as much.
// The launches take turns among copies of the parcel, so that none finds its input in a cache.
func BenchmarkGPUDecoder(b *testing.B) {
	const room, half = 1 << 30, 1 << 29
	g, c := openGPU(b, room), stats.New(nil)
	d, err := NewDecoder(b.Context(), g.Context, nvme.NewCache(nvme.CacheOptions{Dir: b.TempDir()}, c), c)
	must(b, err)
	defer d.Close()
	for _, dtype := range codec.Packed.DTypes {
		for _, size := range []int{8 << 20, 32 << 20, 128 << 20, 384 << 20} {
			b.Run(fmt.Sprint(dtype.String(), "/", size>>20, "MiB"), func(b *testing.B) {
				frames := size / codec.FrameSize
				parcel := gaussianParcel(dtype, frames)
				source := func(i int) uintptr { return g.memory + uintptr(half+i%(half/size)*size) }
				for i := range half / size {
					g.write(b, source(i), parcel)
				}
				for b.Loop() {
					decode := g.timeOn(b, func(i int) error { return d.Launch(g.stream, g.memory, source(i), frames, int64(size/2)) })
					copied := g.timeOn(b, func(i int) error { return g.Copy(g.stream, g.memory, source(i), int64(size)) })
					b.ReportMetric(float64(size)/float64(decode), "GB/s")
					b.ReportMetric(float64(copied)/float64(decode), "of-a-copy")
				}
			})
		}
	}
}
