package checkpoint

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
)

func TestEverySafetensorsType(t *testing.T) {
	for bits, names := range map[int]string{
		4: "F4", 6: "F6_E2M3 F6_E3M2", 8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
		16: "I16 U16 F16 BF16", 32: "I32 U32 F32", 64: "C64 F64 I64 U64",
	} {
		for name := range strings.FieldsSeq(names) {
			h, err := parse(rawSafetensors(fmt.Sprintf(`{"a":{"dtype":%q,"shape":[8],"data_offsets":[0,%d]}}`, name, bits), bits))
			if err != nil || h.tensors[0].DType != name || h.tensors[0].Bytes != int64(bits) {
				t.Errorf("%s: got %+v, %v", name, h, err)
			}
		}
	}
}

// The sizes are sums of the fields of ggml's blocks, so that they check the table and do not repeat it.
func TestEveryGGMLType(t *testing.T) {
	const half, k = 2, 256
	types := map[uint32]struct {
		name         string
		block, bytes uint64
	}{
		0: {"F32", 1, 4}, 1: {"F16", 1, 2}, 28: {"F64", 1, 8}, 30: {"BF16", 1, 2},
		24: {"I8", 1, 1}, 25: {"I16", 1, 2}, 26: {"I32", 1, 4}, 27: {"I64", 1, 8},
		2: {"Q4_0", 32, half + 16}, 3: {"Q4_1", 32, 2*half + 16}, 6: {"Q5_0", 32, half + 4 + 16}, 7: {"Q5_1", 32, 2*half + 4 + 16},
		8: {"Q8_0", 32, half + 32}, 9: {"Q8_1", 32, 2*half + 32}, 20: {"IQ4_NL", 32, half + 16},
		10: {"Q2_K", k, 2*half + k/16 + k/4}, 11: {"Q3_K", k, half + k/4 + k/8 + 12}, 12: {"Q4_K", k, 2*half + 12 + k/2},
		13: {"Q5_K", k, 2*half + 12 + k/2 + k/8}, 14: {"Q6_K", k, half + k/16 + 3*k/4}, 15: {"Q8_K", k, 4 + k + k/8},
		16: {"IQ2_XXS", k, half + k/4}, 17: {"IQ2_XS", k, half + k/4 + k/32}, 22: {"IQ2_S", k, half + k/4 + k/16},
		18: {"IQ3_XXS", k, half + k/4 + k/8}, 21: {"IQ3_S", k, half + k/4 + k/8 + k/32 + 4}, 23: {"IQ4_XS", k, half + 2 + k/2 + k/64},
		19: {"IQ1_S", k, half + k/8 + k/16}, 29: {"IQ1_M", k, k/8 + k/16 + k/32},
		34: {"TQ1_0", k, half + 48 + k/64}, 35: {"TQ2_0", k, half + k/4},
		39: {"MXFP4", 32, 1 + 16}, 40: {"NVFP4", 64, 4 + 32}, 41: {"Q1_0", 128, half + 16}, 42: {"Q2_0", 64, half + 16},
	}
	const typeCount = 43
	for id := range uint32(typeCount + 1) {
		want, known := types[id]
		h, err := parse(rawGGUF(nil, []string{ggufTensor("a", id, 0, want.block, 3)}, 32, int(3*want.bytes)))
		switch {
		case id == typeCount:
			wantRefusal(t, err, "unknown ggml type 43")
		case !known:
			wantRefusal(t, err, fmt.Sprintf("type %d|retired", id))
		case err != nil || h.tensors[0].DType != want.name || h.tensors[0].Bytes != int64(3*want.bytes):
			t.Errorf("type %d: got %+v, %v; want %+v", id, h, err, want)
		}
	}
}

func TestGGUFVersions(t *testing.T) {
	for version := range uint32(5) {
		_, err := parse("GGUF" + le(version) + ggufOf("a")[8:])
		if version == 2 || version == 3 {
			must(t, err)
		} else {
			wantRefusal(t, err, fmt.Sprint("version ", version))
		}
	}
}

func TestEachPartHasItsOwnAlignment(t *testing.T) {
	part := func(number uint16, align int, name string, entries ...string) string {
		entries = append(entries, le("split.no", ggufUint16, number), le("split.count", ggufUint16, uint16(2)))
		return rawGGUF(entries, []string{ggufTensor(name, 0, 0, 1)}, align, 4)
	}
	files := tree{
		"m-00001-of-00002.gguf": part(0, 1024, "a", le(ggufAlignmentKey, ggufUint32, uint32(1024))),
		"m-00002-of-00002.gguf": part(1, 32, strings.Repeat("b", 40)),
	}
	c, err := load(t, files.write(t))
	must(t, err)
	if first, second := c.Tensors[0].Offset, c.Tensors[1].Offset; first != 1024 || second != 160 {
		t.Errorf("the data starts at %d and %d, want 1024 and 160", first, second)
	}
}

func TestSplitKeysMustAgreeWithTheParts(t *testing.T) {
	counted := func(tensors int32) tree {
		first := []string{le("split.no", ggufUint16, uint16(0)), le("split.count", ggufUint16, uint16(3)), le("split.tensors.count", ggufInt32, tensors)}
		return splitGGUF.with(tree{"m-00001-of-00003.gguf": rawGGUF(first, nil, 1, 0)})
	}
	_, err := load(t, counted(2).write(t))
	must(t, err)
	_, err = load(t, counted(3).write(t))
	wantRefusal(t, err, "hold 2 tensors|split.tensors.count is 3")
	_, err = load(t, splitGGUF.with(tree{"m-00002-of-00003.gguf": ggufPart(2, 3, "a")}).write(t))
	wantRefusal(t, err, "named as part 2 of 3|says part 3 of 3")
}

func TestNamesThatDifferInCaseAreTwoTensors(t *testing.T) {
	h, err := parse(safetensorsOf("w", "W"))
	if err != nil || len(h.tensors) != 2 {
		t.Errorf("got %+v, %v", h, err)
	}
}

func TestAGapInSafetensorsIsAWarning(t *testing.T) {
	h, err := parse(rawSafetensors(`{"a":{"dtype":"U8","shape":[1],"data_offsets":[3,4]}}`, 4))
	if err != nil || !strings.HasPrefix(strings.Join(h.warnings, ""), "3 bytes between tensors") {
		t.Errorf("got %+v, %v", h, err)
	}
}

func TestSiblingsAreFoundByTheLinksName(t *testing.T) {
	dir := tree{"m/" + shard1: "-> ../x/1", "m/" + shard2: "-> ../y/2", "x/1": fileA, "y/2": fileB, "x/" + shard2: fileOld}.write(t)
	c, err := load(t, filepath.Join(dir, "m", shard1))
	if err != nil || len(c.Tensors) != 2 || c.Tensors[1].Name != "b" {
		t.Errorf("got %+v, %v", c, err)
	}
}
