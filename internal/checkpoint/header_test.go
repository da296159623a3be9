package checkpoint

import (
	"reflect"
	"strings"
	"testing"
)

const (
	fullJSON = ` {"b\u00e9":{"data_offsets":[3,11],"shape":[],"dtype":"I64","extra":[{"x":null}]},
		"__metadata__":{"format":"pt","n":1},
		"none":{"dtype":"F16","shape":[0,4],"data_offsets":[3,3]},
		"f6":{"dtype":"F6_E2M3","shape":[2,2],"data_offsets":[0,3]}}  `
	lfsPointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
)

var fullGGUF = rawGGUF([]string{
	le(ggufAlignmentKey, ggufUint32, uint32(64)),
	le("name", ggufString, "tiny"),
	le("template", ggufString, strings.Repeat("x", maxMetadataValue+1)),
	le("tokens", ggufArray, ggufString, uint64(2), "a", "bc"),
	le("nested", ggufArray, ggufArray, uint64(1), ggufInt16, uint64(2), []int16{1, 2}),
	le("negative", ggufInt8, int8(-3)),
	le("eps", ggufFloat32, float32(1e-5)),
	le("flag", ggufBool, true),
}, []string{ggufTensor("q", 8, 64, 64, 3), ggufTensor("f", 0, 0, 5)}, 64, 64+204)

func TestReadHeader(t *testing.T) {
	st, gg := int64(8+len(fullJSON)), int64(len(fullGGUF)-64-204)
	for file, want := range map[string]header{
		rawSafetensors(fullJSON, 13): {
			format: "safetensors",
			tensors: []Tensor{
				{"f6", "F6_E2M3", []int64{2, 2}, 0, st, 3},
				{"none", "F16", []int64{0, 4}, 0, st + 3, 0},
				{"bé", "I64", []int64{}, 0, st + 3, 8},
			},
			metadata: map[string]string{"format": "pt", "n": "1"},
			warnings: []string{"2 trailing bytes after the last tensor are ignored"},
		},
		fullGGUF: {
			format:  "gguf",
			tensors: []Tensor{{"f", "F32", []int64{5}, 0, gg, 20}, {"q", "Q8_0", []int64{3, 64}, 0, gg + 64, 204}},
			metadata: map[string]string{
				ggufAlignmentKey: "64", "name": "tiny", "template": "[1025 bytes of text]", "tokens": "[array of 2 string]",
				"nested": "[array of 1 array]", "negative": "-3", "eps": "1e-05", "flag": "true",
			},
		},
	} {
		got, err := parse(file)
		must(t, err)
		if got.shapes = nil; !reflect.DeepEqual(*got, want) {
			t.Errorf("got  %+v\nwant %+v", *got, want)
		}
	}
}

func TestEveryPrefixIsTruncated(t *testing.T) {
	for _, file := range []string{rawSafetensors(fullJSON, 11), fullGGUF} {
		for n := 1; n < len(file); n++ {
			_, err := parse(file[:n])
			wantRefusal(t, err, "truncated")
			// The same, for a file that shrinks after it is opened. Only the header is read.
			if _, err := readHeader(strings.NewReader(file[:n]), int64(len(file)), new(tally)); n < 100 {
				wantRefusal(t, err, "truncated")
			}
		}
	}
}

// badFiles maps the words of a refusal to a file that earns it.
func badFiles() map[string]string {
	one := func(fields string) string { return rawSafetensors(`{"a":{`+fields+`}}`, 4) }
	const u8 = `{"dtype":"U8","shape":[2],"data_offsets":`
	entry := func(values ...any) string { return rawGGUF([]string{le(values...)}, nil, 32, 0) }
	tensors := func(t ...string) string { return rawGGUF(nil, t, 32, 128) }
	long := strings.Repeat("n", maxNameBytes+1)
	return map[string]string{
		"empty":                   "",
		"zeros":                   strings.Repeat("\x00", 600),
		"LFS pointer|git lfs":     lfsPointer,
		"web page":                utf8BOM + "\n<!DOCTYPE html><html>",
		"PyTorch pickle":          "PK\x03\x04\x00\x00\x08\x08\x00\x00archive/data.pkl",
		"Python pickle":           "\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19",
		"gzip":                    "\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03\xed",
		"JSON|Invalid username":   `{"error":"Invalid username"}`,
		"text|Entry not found":    "Entry not found",
		"neither":                 "\x01\x02\x03\x04\x05\x06\x07\x08\x09",
		"before GGUF":             "tjgg\x03\x00\x00\x00\x00\x7d\x00\x00",
		"too large|100000000":     le(uint64(1<<63)) + `{"a":`,
		"expected '{'":            rawSafetensors("[1, 2, 3]", 0),
		"end of the JSON":         rawSafetensors("{} x", 0),
		"not UTF-8":               rawSafetensors("{\"\xff\":1}", 0),
		"duplicate tensor|\"a\"":  rawSafetensors(`{"a":`+u8+`[0,2]},"\u0061":`+u8+`[2,4]}}`, 4),
		"overlap|\"a\"|\"b\"":     rawSafetensors(`{"a":`+u8+`[0,2]},"b":`+u8+`[1,3]}}`, 4),
		"any file":                rawSafetensors(`{"a":`+u8+`[9223372036854775805,9223372036854775807]}}`, 4),
		"duplicate __metadata__":  rawSafetensors(`{"__metadata__":null,"__metadata__":{}}`, 0),
		"header: a name|too long": safetensorsOf(long),
		"duplicate field":         one(`"dtype":"U8","dtype":"I8"`),
		"dtype is missing":        one(`"DType":"U8","shape":[4],"data_offsets":[0,4]`),
		"shape is missing":        one(`"dtype":"U8","data_offsets":[0,1]`),
		"not a pair":              one(`"dtype":"U8","shape":[4],"data_offsets":[4]`),
		"unknown dtype|Q4_0":      one(`"dtype":"Q4_0"`),
		"whole number|-1":         one(`"shape":[-1]`),
		"whole number|1.0":        one(`"shape":[1.0]`),
		"dimensions|limit":        one(`"shape":[1` + strings.Repeat(",1", maxDims) + `]`),
		"nesting|header":          one(`"x":` + strings.Repeat("[", 1000)),
		"before they begin":       one(`"dtype":"U8","shape":[4],"data_offsets":[4,0]`),
		"mismatch":                one(`"dtype":"F32","shape":[4],"data_offsets":[0,4]`),
		"overflows 64":            one(`"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]`),
		"whole bytes":             one(`"dtype":"F4","shape":[3],"data_offsets":[0,2]`),

		"version 1":                             "GGUF" + le(uint32(1), uint64(0), uint64(0)),
		"big-endian":                            "GGUF" + le(uint32(3<<24), uint64(0), uint64(0)),
		"tensors: the limit":                    "GGUF" + le(uint32(3), uint64(1<<60), uint64(0)),
		"entries: the limit":                    "GGUF" + le(uint32(3), uint64(0), uint64(1<<60)),
		"truncated|corrupt":                     entry("k", ggufArray, ggufUint64, uint64(1<<61)),
		"value type 13":                         entry("k", uint32(13), uint8(0)),
		"4097 bytes is too long":                entry(long, ggufBool, true),
		"power of two|48":                       entry(ggufAlignmentKey, ggufUint32, uint32(48)),
		"power of two|\"0\"":                    entry(ggufAlignmentKey, ggufUint32, uint32(0)),
		"power of two|uint64":                   entry(ggufAlignmentKey, ggufUint64, uint64(32)),
		"nesting|arrays":                        rawGGUF([]string{le("k", ggufArray) + strings.Repeat(le(ggufArray, uint64(1)), 100)}, nil, 32, 0),
		"duplicate metadata":                    rawGGUF([]string{le("k", ggufBool, true), le("k", ggufBool, true)}, nil, 32, 0),
		"unknown ggml type 99":                  tensors(ggufTensor("a", 99, 0, 32)),
		"Q4_0_4_4|retired":                      tensors(ggufTensor("a", 31, 0, 32)),
		"rows of 16":                            tensors(ggufTensor("a", 8, 0, 16, 2)),
		"of the alignment":                      tensors(ggufTensor("a", 0, 4, 1)),
		"overflows 63":                          tensors(ggufTensor("a", 0, 1<<63, 1)),
		"33 dimensions":                         tensors(ggufTensor("a", 0, 0, make([]uint64, maxDims+1)...)),
		"belong to none|F32 tensor \"a\"|\"b\"": tensors(ggufTensor("a", 0, 0, 8), ggufTensor("b", 0, 64, 1)),
		"overlap":                               tensors(ggufTensor("a", 0, 0, 9), ggufTensor("b", 0, 32, 1)),
		"duplicate tensor":                      tensors(ggufTensor("a", 0, 0, 1), ggufTensor("a", 0, 32, 1)),
	}
}

func TestBadFiles(t *testing.T) {
	for words, file := range badFiles() {
		t.Run(words, func(t *testing.T) {
			_, err := parse(file)
			wantRefusal(t, err, words)
		})
	}
}
