package checkpoint

import (
	"errors"
	"path/filepath"
	"strings"
	"testing"
)

// fuzzHeader checks that a file is refused, or has tensors that lie apart inside it.
func fuzzHeader(t *testing.T, file string) {
	h, err := parse(file)
	if err != nil {
		if !errors.Is(err, ErrInvalid) {
			t.Fatalf("error = %v, want ErrInvalid", err)
		}
		return
	}
	var end int64
	for _, tensor := range h.tensors {
		if tensor.Shape == nil || tensor.Bytes < 0 || tensor.Bytes > int64(len(file))-tensor.Offset || tensor.Bytes > 0 && tensor.Offset < end {
			t.Fatalf("accepted %+v in a file of %d bytes", tensor, len(file))
		}
		if tensor.Bytes > 0 {
			end = tensor.Offset + tensor.Bytes
		}
	}
	checkPartition(t, h.tensors, Groups(h.tensors))
}

func FuzzSafetensors(f *testing.F) {
	f.Add(fullJSON, uint8(11))
	f.Add(`{"l.0.experts.w":{"dtype":"F4","shape":[2,2,2],"data_offsets":[0,4]}}`, uint8(4))
	f.Fuzz(func(t *testing.T, header string, dataBytes uint8) {
		fuzzHeader(t, rawSafetensors(header, int(dataBytes)))
	})
}

func FuzzGGUF(f *testing.F) {
	f.Add(fullGGUF)
	f.Add(ggufOf("blk.0.a", "output"))
	for _, file := range badFiles() {
		if len(file) < sniffBytes {
			f.Add(file)
		}
	}
	f.Fuzz(fuzzHeader)
}

func FuzzIndex(f *testing.F) {
	f.Add(indexAB)
	f.Add(utf8BOM + indexOf("a", "x/../y", "b", "./z"))
	f.Add("\xff\xfe{\x00}\x00")
	f.Fuzz(func(t *testing.T, text string) {
		ix, err := parseIndex([]byte(text))
		if err != nil {
			if !errors.Is(err, ErrInvalid) {
				t.Fatalf("error = %v, want ErrInvalid", err)
			}
			return
		}
		for _, shard := range ix.shards {
			if path := filepath.Join("/a/model", shard) + "/"; !strings.HasPrefix(path, "/a/model/") {
				t.Fatalf("accepted shard %q", shard)
			}
		}
	})
}
