package text

import (
	"encoding/binary"
	"io"
	"strings"
	"testing"
	"testing/iotest"
	"unicode/utf16"
)

func TestDecode(t *testing.T) {
	const want = "{\"é 模 \U0001F600\"}\r\n"
	encode := func(order binary.ByteOrder, units any) string {
		data, err := binary.Append(nil, order, units)
		if err != nil {
			t.Fatal(err)
		}
		return string(data)
	}
	marked := []rune("\uFEFF" + want)
	files := []string{want, string(marked)}
	for _, order := range []binary.ByteOrder{binary.LittleEndian, binary.BigEndian} {
		files = append(files, encode(order, marked), encode(order, utf16.Encode(marked)), encode(order, utf16.Encode(marked[1:])))
	}
	for _, file := range files {
		if got := Decode([]byte(file)); string(got) != want {
			t.Errorf("Decode(%q) = %q", file, got)
		}
		if got := trickle(t, file); strings.TrimPrefix(got, "\uFEFF") != want {
			t.Errorf("NewReader(%q) gives %q", file, got)
		}
	}
	for _, file := range files[2:] {
		if got := Decode([]byte(file + "\n")); string(got) != want {
			t.Errorf("Decode(%q) with a stray byte = %q", file, got)
		}
	}
	for _, file := range []string{"", "{", "{\x00\x00\x00\x00\x00\x00\x00{}", "caf\xe9"} {
		if got := Decode([]byte(file)); string(got) != file {
			t.Errorf("Decode(%q) = %q, want no change", file, got)
		}
		if got := trickle(t, file); got != file {
			t.Errorf("NewReader(%q) gives %q, want no change", file, got)
		}
	}
}

// trickle decodes a file that arrives a byte at a time, as through a pipe it may.
func trickle(t *testing.T, file string) string {
	t.Helper()
	got, err := io.ReadAll(NewReader(iotest.OneByteReader(strings.NewReader(file))))
	if err != nil {
		t.Fatal(err)
	}
	return string(got)
}
