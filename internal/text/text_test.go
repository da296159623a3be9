package text

import "testing"

func TestSafe(t *testing.T) {
	for in, want := range map[string]string{
		"":                       "",
		`model.layers.0 "a\b"`:   `model.layers.0 "a\b"`,
		"模型.é.\ufffd":            "模型.é.\ufffd",
		"\x1b[2Jx":               `\x1b[2Jx`,
		"a\r\nb\t\x00\x7f":       `a\r\nb\t\x00\x7f`,
		"\u009b31m":              `\u009b31m`,
		"\x9b31m\xe2\x80":        `\x9b31m\xe2\x80`,
		"a\u202eb\u2066c\u2028d": `a\u202eb\u2066c\u2028d`,
	} {
		if got := Safe(in); got != want {
			t.Errorf("Safe(%q) = %q, want %q", in, got, want)
		}
		if again := Safe(want); again != want {
			t.Errorf("Safe(%q) = %q, want it unchanged", want, again)
		}
	}
}
