package trace

import (
	"errors"
	"io"
	"reflect"
	"strings"
	"testing"
	"testing/iotest"
)

const sample = `{"group": "m/layers.0", "bytes": 10}
{"acquire": ["m/layers.0"]}
`

func readAll(src io.Reader) (records []Record, warnings []string, err error) {
	r := NewReader(src)
	for {
		rec, err := r.Read()
		if errors.Is(err, io.EOF) {
			return records, r.Warnings(), nil
		}
		if err != nil {
			return records, nil, err
		}
		rec.Line = 0
		records = append(records, rec)
	}
}

// widen pads each character of an ASCII text, which makes it UTF-16 or UTF-32.
func widen(ascii, before, after string) string {
	return before + strings.Join(strings.Split(ascii, ""), after+before) + after
}

func TestSpellingChangesNothing(t *testing.T) {
	want := []Record{
		{Kind: Declare, Model: "m", Group: "m/layers.0", Bytes: 10},
		{Kind: Acquire, Groups: []string{"m/layers.0"}},
	}
	for name, text := range map[string]string{
		"plain":           sample,
		"byte-order mark": "\uFEFF" + sample,
		"UTF-16":          "\xff\xfe" + widen(sample, "", "\x00"),
		"UTF-16, no mark": widen(sample, "\x00", ""),
		"UTF-32":          "\x00\x00\xfe\xff" + widen(sample, "\x00\x00\x00", ""),
		"CRLF":            strings.ReplaceAll(sample, "\n", "\r\n"),
		"blank lines":     "\n" + strings.ReplaceAll(sample, "\n", "\n \t\n"),
		"no last newline": strings.TrimSpace(sample),
		"version":         `{"version": 1}` + "\n" + sample,
		"unknown fields":  strings.ReplaceAll(sample, "}", `, "at": [1.5], "id": null}`),
		"float":           strings.Replace(sample, "10", "1.0e1", 1),
		"long line":       strings.Repeat(" ", 200_000) + sample,
	} {
		got, warnings, err := readAll(strings.NewReader(text))
		if err != nil || warnings != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %q, %v", name, got, warnings, err)
		}
	}
}

func TestDeclarations(t *testing.T) {
	for _, c := range []struct {
		fields, model string
		expert        bool
	}{
		{`"group": "m/a/b"`, "m", false},
		{`"group": "org/m/b", "model": "org/m"`, "org/m", false},
		{`"group": "bare"`, "", false},
		{`"group": "m/layers.1.experts.20"`, "m", true},
		{`"group": "m/layers.1.shared_experts.0"`, "m", false},
		{`"group": "m/layers.1.experts.20", "expert": false`, "m", false},
		{`"group": "m/e", "expert": true`, "m", true},
	} {
		got, err := parse([]byte(`{"bytes": 1, ` + c.fields + `}`))
		if err != nil || got.Model != c.model || got.Expert != c.expert {
			t.Errorf("%s: got %+v, %v", c.fields, got, err)
		}
	}
}

var faults = map[string]string{
	`[1]`:                              "does not start a JSON object",
	`{"acquire": ["a"`:                 "not valid JSON",
	`{"end": 1} {"end": 2}`:            "one whole object on each line",
	"{\"end\": 1}\r{\"end\": 2}":       "carriage return",
	"{\"sleep\": \"\xe9\"}":            "not valid UTF-8",
	`{"access": ["a"]}`:                "needs one of the fields group, acquire",
	`{"acquire": [], "hint": []}`:      `both "acquire" and "hint"`,
	`{"acquire": "a"}`:                 "a list of group names",
	`{"acquire": [1]}`:                 "a name in quotes",
	`{"release": -1}`:                  "a lease's id",
	`{"priority": 1}`:                  `needs its "model"`,
	`{"group": "", "bytes": 1}`:        "no name",
	`{"group": "a"}`:                   `needs its size`,
	`{"group": "a", "bytes": "1"}`:     "a whole number",
	`{"group": "a", "bytes": -1}`:      "a whole number from 0",
	`{"group": "a", "bytes": 1.5}`:     "a whole number from 0",
	`{"group": "a", "bytes": 1e30}`:    "a whole number from 0",
	`{"version": 0}`:                   "no format version 0",
	`{"version": 2, "group": ["new"]}`: "format version 2",
}

func wantFault(t *testing.T, text string, line int, cause string) {
	t.Helper()
	_, _, err := readAll(strings.NewReader(text))
	var fault *Error
	if !errors.As(err, &fault) || fault.Line != line || !strings.Contains(err.Error(), cause) {
		t.Errorf("%.150q: got %v, want line %d and %q", text, err, line, cause)
	}
}

func TestFaultsNameLineAndCause(t *testing.T) {
	for text, cause := range faults {
		wantFault(t, sample+"\n"+text+"\n", 4, cause)
	}
	wantFault(t, sample+`{"acquire": "whole, and wrong"}`, 3, "a list")
	wantFault(t, widen(sample+"[1]\n", "", "\x00"), 3, "does not start a JSON object")
	wantFault(t, "\x1f\x8b\x08", 1, "gzip")
}

func TestCutLastLineIsAWarning(t *testing.T) {
	const last = `{"acquire":["m/é"],"id":12}`
	for n := 1; n < len(last); n++ {
		got, warnings, err := readAll(strings.NewReader(sample + last[:n]))
		if err != nil || len(got) != 2 || len(warnings) != 1 || !strings.Contains(warnings[0], "line 3 is cut short") {
			t.Errorf("%q: got %d records, %q, %v", last[:n], len(got), warnings, err)
		}
	}
}

func TestReadErrorIsNoEnd(t *testing.T) {
	src := io.MultiReader(strings.NewReader(sample+"{"), iotest.ErrReader(io.ErrClosedPipe))
	if _, _, err := readAll(src); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v", err)
	}
}

func FuzzReader(f *testing.F) {
	f.Add(sample)
	for text := range faults {
		f.Add(sample + text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		records, _, err := readAll(strings.NewReader(text))
		var fault *Error
		if lines := strings.Count(text, "\n") + 1; err != nil && (!errors.As(err, &fault) || fault.Line > lines) {
			t.Fatalf("an error without a line of the input: %v", err)
		}
		if err != nil || strings.Contains(text, "\x00") { // UTF-16 and UTF-32 have wider newlines
			return
		}
		again, _, err := readAll(strings.NewReader(strings.ReplaceAll(text, "\n", "\r\n\r\n")))
		if err != nil || !reflect.DeepEqual(again, records) {
			t.Fatalf("with CRLF and blank lines: got %+v, %v; want %+v", again, err, records)
		}
	})
}
