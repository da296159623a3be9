package trace

import (
	"bytes"
	"errors"
	"io"
	"os"
	"reflect"
	"testing"
)

// The fixture has every record and field of version 1, and must never change.
func TestFormatVersion1AlwaysOpens(t *testing.T) {
	text, err := os.ReadFile("testdata/v1.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	const layer, expert = "m/layers.0", "m/layers.0.experts.3"
	r := NewReader(bytes.NewReader(text))
	for i, want := range []Record{
		{Kind: Declare, Group: layer, Model: "m", Bytes: 1 << 20},
		{Kind: Declare, Group: expert, Model: "m", Bytes: 4096, Expert: true},
		{Kind: Declare, Group: "router", Model: "org%2Fn", Bytes: 512, Expert: true},
		{Kind: Priority, Model: "m", Priority: 2},
		{Kind: Pin, Groups: []string{layer}},
		{Kind: Hint, Groups: []string{expert}, Consumer: 1},
		{Kind: Acquire, Groups: []string{layer, expert}, Consumer: 1, ID: 7, HasID: true},
		{Kind: Acquire, Groups: []string{"router"}},
		{Kind: Release, ID: 7},
		{Kind: Unpin, Groups: []string{layer}},
		{Kind: Sleep, Model: "m"},
		{Kind: Wake, Model: "m", Groups: []string{layer}},
		{Kind: Wake, Model: "m"},
		{Kind: EndConsumer, Consumer: 1},
		{Kind: Unload, Model: "m"},
	} {
		want.Line = i + 2 // the version comes first
		if got, err := r.Read(); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("got %+v and error %v, want %+v", got, err, want)
		}
	}
	if _, err := r.Read(); !errors.Is(err, io.EOF) || len(r.Warnings()) != 1 {
		t.Errorf("got %v and warnings %q, want the end and a warning that recording stopped", err, r.Warnings())
	}
}
