package checkpoint

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func openFile(path string) (Source, error) {
	dir, name := filepath.Split(path)
	return localDir(dir).open(name)
}

func load(t testing.TB, path string) (*Checkpoint, error) {
	c, sources, err := Open(t.Context(), path, openFile)
	for _, s := range sources {
		must(t, s.Close())
	}
	return c, err
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantRefusal checks that err is ErrInvalid and holds each of the words, which '|' separates.
func wantRefusal(t *testing.T, err error, words string) {
	t.Helper()
	if !errors.Is(err, ErrInvalid) || errors.Is(err, os.ErrNotExist) {
		t.Fatalf("error = %v, want ErrInvalid", err)
	}
	for word := range strings.SplitSeq(words, "|") {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("error lacks %q: %v", word, err)
		}
	}
}

// tree is the contents of files by path. "-> TARGET" makes a link.
type tree map[string]string

func (tr tree) write(t testing.TB) string {
	dir := filepath.Join(t.TempDir(), "root")
	must(t, os.Mkdir(dir, 0o755))
	for name, content := range tr {
		path := filepath.Join(dir, name)
		must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		if target, ok := strings.CutPrefix(content, "-> "); ok {
			must(t, os.Symlink(target, path))
		} else {
			must(t, os.WriteFile(path, []byte(content), 0o644))
		}
	}
	return dir
}

func parse(file string) (*header, error) {
	return readHeader(strings.NewReader(file), int64(len(file)), new(tally))
}

// le encodes values as GGUF does: little-endian, and strings after their length.
func le(values ...any) string {
	var b strings.Builder
	for _, v := range values {
		if s, ok := v.(string); ok {
			b.WriteString(le(uint64(len(s))) + s)
		} else if err := binary.Write(&b, binary.LittleEndian, v); err != nil {
			panic(err)
		}
	}
	return b.String()
}

func rawSafetensors(header string, dataBytes int) string {
	return le(header) + strings.Repeat("\x01", dataBytes)
}

// safetensorsOf returns a file with a one-byte tensor of each name.
func safetensorsOf(names ...string) string {
	entries := make([]string, len(names))
	for i, name := range names {
		key, _ := json.Marshal(name)
		entries[i] = fmt.Sprintf(`%s:{"dtype":"U8","shape":[1],"data_offsets":[%d,%d]}`, key, i, i+1)
	}
	return rawSafetensors("{"+strings.Join(entries, ",")+"}", len(names))
}

// indexOf takes tensor and shard names in turn.
func indexOf(pairs ...string) string {
	var entries []string
	for i := 0; i < len(pairs); i += 2 {
		entries = append(entries, fmt.Sprintf("%q: %q", pairs[i], pairs[i+1]))
	}
	return "{\n\"metadata\": {\"total_size\": 1.5e3},\n\"weight_map\": {\n" + strings.Join(entries, ",\n") + "\n}}\n"
}

func rawGGUF(entries, tensors []string, align, dataBytes int) string {
	head := "GGUF" + le(uint32(3), uint64(len(tensors)), uint64(len(entries))) + strings.Join(entries, "") + strings.Join(tensors, "")
	return head + strings.Repeat("\x00", -len(head)&(align-1)) + strings.Repeat("\x01", dataBytes)
}

func ggufTensor(name string, typ uint32, offset uint64, dims ...uint64) string {
	return le(name, uint32(len(dims)), dims, typ, offset)
}

// ggufPart returns part number (from 0) of count, with a small tensor of each name.
func ggufPart(number, count uint16, names ...string) string {
	tensors := make([]string, len(names))
	for i, name := range names {
		tensors[i] = ggufTensor(name, 0, uint64(32*i), 8)
	}
	return rawGGUF([]string{le("split.no", ggufUint16, number), le("split.count", ggufUint16, count)}, tensors, 32, 32*len(names))
}

func ggufOf(names ...string) string { return ggufPart(0, 0, names...) }
