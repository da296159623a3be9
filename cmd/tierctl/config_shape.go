package main

import (
	"fmt"
	"strings"
)

// Limits on a config file. docs/reference/limits.md lists them for users.
const (
	maxConfigBytes   = 1 << 20
	maxConfigNesting = 8 // brackets, and dots in a key
	maxConfigKey     = 256
)

// checkShape refuses deep nesting and long keys before the TOML parser sees them:
// it recurses without bound, and copies a key's whole path for each key below it.
// No limit on the file's size would do instead: the cost is quadratic, and one
// dotted key of 16 KiB takes the parser 900 MiB.
func checkShape(toml string) error {
	var (
		depth, dots, key int // key is where the text that may be one starts
		inValue          bool
	)
	for i := 0; i < len(toml); i++ {
		endsKey := false
		switch toml[i] {
		case '#':
			comment, _, _ := strings.Cut(toml[i:], "\n")
			i += len(comment) - 1
		case '"', '\'':
			i = stringEnd(toml, i)
		case '.':
			dots++
		case '[', '{':
			depth, key = depth+1, i+1
		case ']', '}':
			depth, endsKey = max(depth-1, 0), !inValue
		case '=':
			endsKey, inValue = true, true
		case ',', '\n':
			dots, key, inValue = 0, i+1, inValue && depth > 0
		}
		switch line := func() int { return 1 + strings.Count(toml[:i], "\n") }; {
		case endsKey && i-key > maxConfigKey:
			return fmt.Errorf("line %d: a key is longer than the limit of %d bytes; keys are the names of flags", line(), maxConfigKey)
		case depth+dots > maxConfigNesting:
			return fmt.Errorf("line %d: brackets and dots nest deeper than the limit of %d; put text in quotes, and use no tables but [[models]]", line(), maxConfigNesting)
		}
	}
	return nil
}

// stringEnd returns the position of the last byte of the string that opens at start.
func stringEnd(toml string, start int) int {
	quote := toml[start : start+1]
	if triple := strings.Repeat(quote, 3); strings.HasPrefix(toml[start:], triple) {
		quote = triple
	}
	for i := start + len(quote); i < len(toml); i++ {
		switch {
		case toml[i] == '\\' && quote[0] == '"':
			i++
		case toml[i] == '\n' && len(quote) == 1: // unclosed, which the parser will say
			return i - 1
		case strings.HasPrefix(toml[i:], quote) && (len(quote) == 1 || !strings.HasPrefix(toml[i+1:], quote)):
			return i + len(quote) - 1
		}
	}
	return len(toml) - 1
}
