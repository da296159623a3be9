package checkpoint

import (
	"cmp"
	"strings"
)

// compareNatural orders strings with their runs of digits read as numbers, so
// that "a2" comes before "a10". Only equal strings compare equal.
func compareNatural(a, b string) int {
	// Names share long prefixes: start at the number or byte where they part.
	same := 0
	for same < len(a) && same < len(b) && a[same] == b[same] {
		same++
	}
	for same > 0 && isDigit(a[same-1]) {
		same--
	}
	for x, y := a[same:], b[same:]; ; {
		switch {
		case x == "" || y == "":
			return cmp.Or(cmp.Compare(len(x), len(y)), strings.Compare(a, b))
		case isDigit(x[0]) && isDigit(y[0]):
			var m, n string
			m, x = cutDigits(x)
			n, y = cutDigits(y)
			if c := cmp.Or(cmp.Compare(len(m), len(n)), strings.Compare(m, n)); c != 0 {
				return c
			}
		case x[0] != y[0]:
			return cmp.Compare(x[0], y[0])
		default:
			x, y = x[1:], y[1:]
		}
	}
}

// cutDigits splits off the digits that s starts with, less leading zeros.
func cutDigits(s string) (digits, rest string) {
	start := 0
	for start < len(s) && s[start] == '0' {
		start++
	}
	end := start
	for end < len(s) && isDigit(s[end]) {
		end++
	}
	return s[start:end], s[end:]
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }
