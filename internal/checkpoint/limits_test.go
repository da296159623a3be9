package checkpoint

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/growth"
)

// refusalBytes is what a refusal may allocate: GGUF's read buffer, and as much again.
const refusalBytes = 2 << 20

// sparse is a file of any size that is zeros after its start.
type sparse struct {
	start string
	size  int64
}

func (sparse) Name() string  { return "sparse" }
func (sparse) Close() error  { return nil }
func (s sparse) Size() int64 { return s.size }

func (s sparse) ReadAt(p []byte, off int64) (int, error) {
	clear(p)
	copy(p, s.start[min(off, int64(len(s.start))):])
	return len(p), nil
}

func ggufClaiming(tensors, entries uint64, rest ...any) string {
	return "GGUF" + le(uint32(3), tensors, entries) + le(rest...)
}

func TestClaimsTakeNoMemory(t *testing.T) {
	const small, large = 4096, 1 << 40
	for _, c := range []struct {
		file  sparse
		words string
	}{
		{sparse{le(uint64(maxSafetensorsHeader)) + `{"`, small}, "truncated"},
		{sparse{le(uint64(maxSafetensorsHeader+1)) + `{"`, large}, "limit is 100000000"},
		{sparse{ggufClaiming(maxTensors, 0), small}, "truncated"},
		{sparse{ggufClaiming(maxTensors+1, 0), large}, "limit is 4194304"},
		{sparse{ggufClaiming(maxTensors, 0, uint64(1<<30)), large}, "too long"},
		{sparse{ggufClaiming(0, maxMetadataEntries), small}, "truncated"},
		{sparse{ggufClaiming(0, maxMetadataEntries), large}, "duplicate"},
		{sparse{ggufClaiming(0, maxMetadataEntries+1), large}, "limit is 1048576"},
		{sparse{ggufClaiming(0, 1, "k", ggufString, uint64(maxGGUFHeader)), large}, "too large"},
		{sparse{ggufClaiming(0, 1, "k", ggufArray, ggufString, uint64(1<<30)), large}, "too large"},
		{sparse{ggufClaiming(0, 1, "k", ggufArray, ggufUint8, uint64(1<<20)), small}, "truncated"},
		{sparse{ggufClaiming(1, 0, "a", uint32(1<<31)), large}, "dimensions"},
	} {
		growth.Within(t, refusalBytes, func() {
			_, err := readHeader(c.file, c.file.size, new(tally))
			wantRefusal(t, err, c.words)
		})
	}
}

func TestLimitsOnAModel(t *testing.T) {
	tensorOf := func(name string, bytes int64) sparse {
		head := rawSafetensors(fmt.Sprintf(`{%q:{"dtype":"U8","shape":[%d],"data_offsets":[0,%[2]d]}}`, name, bytes), 0)
		return sparse{head, int64(len(head)) + bytes}
	}
	open := func(files map[string]sparse) error {
		_, _, err := OpenListed(t.Context(), Listing{Root: "r", Files: slices.Collect(maps.Keys(files))}, func(name string) (sparse, error) { return files[name], nil })
		return err
	}
	must(t, open(map[string]sparse{shard1: tensorOf("a", maxModelBytes-1), shard2: tensorOf("b", 1)}))
	for words, files := range map[string]map[string]sparse{
		"limit of 64 TiB":    {shard1: tensorOf("a", maxModelBytes), shard2: tensorOf("b", 1)},
		"64 TiB":             {single: tensorOf("a", 1<<61)},
		"limit is 268435456": {theIndex: {"{", maxIndexBytes + 1}},
		"limit of 16384":     {"m-1-of-16385.safetensors": tensorOf("a", 1)},
	} {
		growth.Within(t, refusalBytes, func() { wantRefusal(t, open(files), words) })
	}
}

func TestFilesShareTheLimitsOnHeadersAndTensors(t *testing.T) {
	for _, file := range []string{safetensorsOf("a", "b"), ggufOf("a", "b")} {
		var headers, tensors tally
		headers.headerBytes.Store(maxHeaderBytes - int64(len(file)))
		tensors.tensors.Store(maxTensors - 2)
		for words, model := range map[string]*tally{"limit of 512 MiB": &headers, "limit of 4194304": &tensors} {
			_, err := readHeader(strings.NewReader(file), int64(len(file)), model)
			must(t, err)
			_, err = readHeader(strings.NewReader(file), int64(len(file)), model)
			wantRefusal(t, err, words)
		}
	}
}

func TestWhatIsAtALimitIsRead(t *testing.T) {
	name := strings.Repeat("n", maxNameBytes)
	nested := strings.Repeat("[", maxNesting-2) + strings.Repeat("]", maxNesting-2)
	for _, file := range []string{
		safetensorsOf(name), ggufOf(name),
		rawSafetensors(`{"a":{"dtype":"U8","data_offsets":[0,1],"x":`+nested+`,"shape":[1`+strings.Repeat(",1", maxDims-1)+`]}}`, 1),
	} {
		_, err := parse(file)
		must(t, err)
	}
}

func TestLimitsInAnIndex(t *testing.T) {
	var pairs []string
	for i := range maxShards + 1 {
		pairs = append(pairs, fmt.Sprint(i), fmt.Sprint(i))
	}
	for words, index := range map[string]string{
		"more shards": indexOf(pairs...),
		"too long":    indexOf(strings.Repeat("n", maxNameBytes+1), shard1),
		"nesting":     `{"metadata":` + strings.Repeat("[", 1<<20),
	} {
		growth.Within(t, uint64(refusalBytes+20*len(index)), func() {
			_, err := parseIndex([]byte(index))
			wantRefusal(t, err, words)
		})
	}
}

func TestAShortHeaderMakesFewGroups(t *testing.T) {
	for _, layer := range []string{"l.%d.experts.w:4096x0x0", strings.Repeat("l", 4000) + ".%d.experts.w:4096x1x1"} {
		var tensors []Tensor
		for i := range 8 {
			tensors = append(tensors, tensorsOf(fmt.Sprintf(layer, i))...)
		}
		growth.Within(t, refusalBytes, func() { checkPartition(t, tensors, Groups(tensors)) })
	}
}

func TestShardsThatNamesClaimAreNotSearchedFor(t *testing.T) {
	files := unindexed.with(nil)
	for i := range 20 {
		files[fmt.Sprintf("model-1-of-%d.safetensors", maxShards-i)] = fileOld
	}
	dir := files.write(t)
	growth.Within(t, refusalBytes, func() {
		_, err := load(t, dir)
		must(t, err)
	})
}
