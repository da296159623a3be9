package jsonscan

import (
	"encoding/json"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"
)

// wholeEscapes matches all but half a surrogate pair, which safetensors refuses and encoding/json does not.
var wholeEscapes = regexp.MustCompile(`\\(u[dD][89abAB]..\\u[dD][c-fC-F]|u[^dD]|u[dD][0-7]|[^u])`)

func FuzzAgreesWithEncodingJSON(f *testing.F) {
	for _, seed := range []string{
		` {"a": [1, -2.5e3, true, null, "\u00e9\n\""], "b": {}} `, `[]`, `"x"`, "", "\x00", "1\x00",
		`{"a":1,}`, `[,1]`, `[1 2]`, `{"a"}`, `{1:2}`, `01`, `"\x"`, "\"\n\"", `"\`, `{} {}`, `nul`, `[1"a"]`,
		`"\ud83d\ude00"`, `"\\ud800"`, `"\ufffd"`, `"a\ud800"`, `"\uDC00"`, `"\ud800\n"`, `"\ud800\ud800\udc00"`,
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		s := New(text)
		got := s.Skip() == nil && s.End() == nil
		want := json.Valid([]byte(text)) && utf8.ValidString(text) && !strings.Contains(wholeEscapes.ReplaceAllString(text, ""), `\`)
		if got != want && strings.Count(text, "[")+strings.Count(text, "{") <= MaxDepth {
			t.Errorf("%q: accepted = %v, want %v", text, got, want)
		}
	})
}
