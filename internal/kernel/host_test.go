package kernel

import (
	"bufio"
	"bytes"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/codec/codectest"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

var onCPU = flag.Bool("kernel", false, "run the CUDA kernels on the CPU, which takes g++ and some seconds")

// cpu is a device whose kernels run in testdata/host.cc, on memory that this process shares.
type cpu struct {
	free     []byte
	requests io.Writer
	replies  *bufio.Reader
}

var cpuKernels = []string{"", "choose", "move", "turn"}

func newCPU(t *testing.T) *cpu {
	if !*onCPU {
		t.Skip("needs -kernel")
	}
	const address, size = vram.Ptr(1 << 45), 64 << 20
	host := filepath.Join(t.TempDir(), "host")
	if out, err := exec.CommandContext(t.Context(), "g++", "-std=c++17", "-O1", "-fno-strict-aliasing", "-pthread", "-o", host, "testdata/host.cc").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	file, err := os.Create(filepath.Join(t.TempDir(), "memory"))
	must(t, err)
	defer file.Close()
	must(t, file.Truncate(size))
	at, err := unix.MmapPtr(int(file.Fd()), 0, pointerTo(address), size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED_NOREPLACE)
	must(t, err)
	cmd := exec.CommandContext(t.Context(), host, file.Name(), fmt.Sprint(uint64(address)), fmt.Sprint(size))
	requests, err := cmd.StdinPipe()
	must(t, err)
	replies, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Wait() // the test's end has killed it
		must(t, unix.MunmapPtr(at, size))
	})
	return &cpu{address.Host(size), requests, bufio.NewReader(replies)}
}

func pointerTo(p vram.Ptr) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(p.Host(1))) }

func (c *cpu) alloc(n int64) (mem []byte) {
	mem, c.free = c.free[:n], c.free[(n+255)&^255:]
	return mem
}

func (*cpu) LoadModule([]byte) (uintptr, error)         { return 1, nil }
func (*cpu) UnloadModule(uintptr) error                 { return nil }
func (*cpu) Occupancy(uintptr, uint32) (float64, error) { return 1, nil }
func (*cpu) Function(_ uintptr, name string) (uintptr, error) {
	return uintptr(slices.Index(cpuKernels, name)), nil
}

func (c *cpu) Launch(_, function uintptr, blocks, _ uint32, args ...uint64) error {
	var all [10]uint64
	copy(all[:], args)
	if _, err := fmt.Fprintln(c.requests, cpuKernels[function], blocks, strings.Trim(fmt.Sprint(all), "[]")); err != nil {
		return err
	}
	_, err := c.replies.ReadString('\n')
	return err
}

func (c *cpu) open(t *testing.T, code code) *Module {
	m, err := openModule(t.Context(), c, stats.New(nil), code, func() (toolchain, error) { return toolchain{}, io.EOF })
	must(t, err)
	t.Cleanup(func() { must(t, m.Close()) })
	return m
}

// The raw form of an expert: two tensors side by side, and one of an odd size.
var cpuItems = []Item{{At: 0, Bytes: 4096}, {At: 4096, Bytes: 14336}, {At: 18432, Bytes: 37}}

// source returns an expert as one parcel, whose frames ignore where the tensors end, or else raw. Its dtype goes by the seed.
func (c *cpu) source(seed int, packed bool) Source {
	d := codec.Packed.DTypes[seed/2%len(codec.Packed.DTypes)]
	data := codectest.Weights(d, uint64(seed), 18600/d.Width())[:18432+37]
	var pieces []codec.Piece
	if packed {
		raw := data
		data = nil
		for at := 0; at < len(raw); at += codec.FrameSize {
			part := raw[at:min(at+codec.FrameSize, len(raw))]
			piece := codec.Piece{Dst: uint64(at), Src: uint32(codec.TableSize(2) + len(data)), Len: uint16(len(part)), DType: d}
			data, packed = codec.AppendFrame(data, part, d)
			piece.Plain = !packed
			pieces = append(pieces, piece)
		}
		data = append(data, make([]byte, -len(data)&15)...)
		data = append(codec.AppendTable(nil, pieces, uint32(codec.TableSize(2)+len(data))), data...)
	}
	mem := c.alloc(int64(len(data)))
	copy(mem, data)
	return Source{At: Address(mem), Bytes: uint32(len(mem)), Pieces: uint32(len(pieces))}
}

// pool also returns the memory of its slots.
func (c *cpu) pool(shape prefetch.SlotShape, sources []Source) (*Pool, []byte) {
	p := &Pool{SlotShape: shape, Sources: sources, CellBytes: 18 << 10, Report: &Words[Report](c.alloc(32))[0]}
	p.CellMemory = Address(c.alloc(int64(shape.Cells+1) * p.CellBytes))
	slots := c.alloc(int64(shape.Slots) * (18432 + 37))
	at := Address(slots)
	for _, item := range cpuItems {
		item.First, item.Stride = at, item.Bytes
		p.Items, at = append(p.Items, item), at+vram.Ptr(int64(shape.Slots)*item.Bytes)
	}
	state := c.alloc(p.StateSize())
	p.State = Address(state)
	p.Reset(state)
	return p, slots
}

func TestTheKernelsOfATableDoWhatTheirTwinsDo(t *testing.T) {
	const layers, experts = 3, 8
	c := newCPU(t)
	x := &Experts{module: c.open(t, expertsCode), move: 2, teams: teams{2, 1, 1}}
	for _, shape := range []prefetch.SlotShape{{Slots: 3}, {Slots: 10}, {Slots: 8, Cells: 7}} {
		shape.Layers, shape.Experts = layers, experts
		var sources []Source
		for i := range layers * experts {
			sources = append(sources, c.source(i, shape.Cells > 0 || i%2 == 0))
		}
		ours, got := c.pool(shape, sources)
		twin, want := c.pool(shape, sources)
		random, choices, slots := rand.New(rand.NewPCG(1, 2)), Words[int64](c.alloc(64)), [2][]byte{c.alloc(64), c.alloc(64)}
		for n := range 45 {
			call := Call{Layer: n % layers, End: experts, Choices: Address(choices), Count: 3, Wide: true}
			for i := range choices {
				choices[i] = int64(random.IntN(2+random.IntN(experts+1)) - 1)
			}
			if random.IntN(5) == 0 {
				call.Count = len(choices)
				call.First = random.IntN(experts) / shape.Wave(call.Count) * shape.Wave(call.Count)
				call.End = call.First + shape.Wave(call.Count)
			}
			if guess := (Call{Layer: call.Layer, End: experts}); random.IntN(4) == 0 {
				must(t, x.Ahead(0, 0, func() error { return nil }, ours, guess, 2))
				must(t, twin.ahead(guess, 2))
			}
			call.Slots = Address(slots[0])
			must(t, x.Bring(0, ours, call))
			call.Slots = Address(slots[1])
			must(t, twin.bring(call))
			for what, pair := range map[string][2][]byte{
				"slots": slots, "map": {ours.Map().Host(4 * experts), twin.Map().Host(4 * experts)}, "bytes": {got, want},
			} {
				if !bytes.Equal(pair[0], pair[1]) {
					t.Fatalf("%+v, call %d: the %s differ", shape, n, what)
				}
			}
			if a, b := fmt.Sprint(ours.Report), fmt.Sprint(twin.Report); a != b {
				t.Fatalf("%+v, call %d: the kernels report %s, and the twin %s", shape, n, a, b)
			}
		}
	}
}

func TestTheKernelOfATurnLogCountsReplays(t *testing.T) {
	c := newCPU(t)
	log := &TurnLog{module: c.open(t, turnCode), words: Words[atomic.Uint64](c.alloc(TurnLogSize(3)))}
	for _, stretch := range [][2]int{{0, 2}, {2, 3}, {0, 1}, {2, 3}} {
		must(t, log.Note(0, stretch[0], stretch[1], true))
	}
	if steps, graphs, ok := log.Replays(); !ok || graphs != 4 || !slices.Equal(steps, []int64{2, 1, 2}) || log.Faults() != 1 {
		t.Errorf("got %v in %d graphs, and %d faults", steps, graphs, log.Faults())
	}
}
