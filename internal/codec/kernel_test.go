package codec_test

import (
	"bytes"
	"flag"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/codec/codectest"
)

var (
	onCPU    = flag.Bool("kernel", false, "run the CUDA decoder on the CPU, which takes g++ and some seconds")
	sanitize = flag.String("sanitize", "", "with -kernel, the sanitizers of g++ to use, such as address,undefined or thread")
)

func TestKernelOnTheCPU(t *testing.T) {
	if !*onCPU {
		t.Skip("needs -kernel")
	}
	host := filepath.Join(t.TempDir(), "host")
	args := []string{"-std=c++17", "-O1", "-fno-strict-aliasing", "-pthread", "-o", host, "testdata/host.cc"}
	if *sanitize != "" {
		args = append(args, "-g", "-fno-sanitize-recover=all", "-fsanitize="+*sanitize)
	}
	if out, err := exec.CommandContext(t.Context(), "g++", args...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	launch := func(parcel []byte, pieces, size int) []byte {
		cmd := exec.CommandContext(t.Context(), host, strconv.Itoa(pieces), strconv.Itoa(len(parcel)), strconv.Itoa(size))
		cmd.Stdin, cmd.Stderr = bytes.NewReader(slices.Concat(parcel, untouched(size))), os.Stderr
		memory, err := cmd.Output()
		if err != nil {
			t.Fatal(err)
		}
		return memory
	}

	for _, c := range codectest.Cases() {
		if !bytes.Equal(launch(c.Parcel, c.Pieces, len(c.Want)), c.Want) {
			t.Errorf("%s: wrong bytes", c.Name)
		}
	}

	// Of a damaged frame, all that can be asked is to stay inside its piece.
	for _, d := range codec.Packed.DTypes {
		for got := range slices.Chunk(launch(damagedParcel(d), damagedCount, damagedCount*slot), slot) {
			if !bytes.Equal(slices.Concat(got[:margin], got[slot-margin:]), untouched(2*margin)) {
				t.Fatalf("a damaged %s frame was written outside its piece", d)
			}
		}
	}
}

const slot, margin, damagedCount = 9200, 100, 40

// damagedParcel has a piece within the margins of each slot. Its last frame is cut short.
func damagedParcel(d codec.DType) []byte {
	random, raw := rand.New(rand.NewPCG(1, 0)), codectest.Weights(d, 1, slot/d.Width())
	frame, _ := codec.AppendFrame(nil, raw, d)
	headers := []int{0}
	if d == codec.F8E4M3 {
		first, _ := codec.AppendFrame(nil, raw[:codec.FrameSize/2], d)
		headers = append(headers, len(first))
	}
	var pieces []codec.Piece
	var data []byte
	for i := range damagedCount {
		src := codec.TableSize(damagedCount) + len(data)
		pieces = append(pieces, codec.Piece{Dst: uint64(i*slot + margin), Src: uint32(src), Skip: uint16(i), Len: slot - 2*margin, DType: d})
		damaged := slices.Clone(frame)
		if i%2 == 0 {
			damaged[headers[i/2%len(headers)]+9+random.IntN(7)] ^= 1 << random.IntN(8) // a count
		} else {
			copy(damaged[len(frame)-40*i:], bytes.Repeat([]byte{0xff}, 20*i)) // the codes
		}
		data = append(data, damaged...)
	}
	data = data[:len(data)-codec.Alignment]
	return append(codec.AppendTable(nil, pieces, uint32(codec.TableSize(damagedCount)+len(data))), data...)
}

func untouched(n int) []byte { return bytes.Repeat([]byte{codectest.Untouched}, n) }
