package jsonscan

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode/utf8"
)

func FuzzAgreesWithEncodingJSON(f *testing.F) {
	for _, seed := range []string{
		` {"a": [1, -2.5e3, true, null, "\u00e9\n\""], "b": {}} `, `[]`, `"x"`, "", "\x00", "1\x00",
		`{"a":1,}`, `[,1]`, `[1 2]`, `{"a"}`, `{1:2}`, `01`, `"\x"`, "\"\n\"", `"\`, `{} {}`, `nul`, `[1"a"]`,
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		s := New(text)
		got := s.Skip() == nil && s.End() == nil
		want := json.Valid([]byte(text)) && utf8.ValidString(text)
		if got != want && strings.Count(text, "[")+strings.Count(text, "{") <= MaxDepth {
			t.Errorf("%q: accepted = %v, want %v", text, got, want)
		}
	})
}
