package trace

import (
	"strconv"
	"unicode/utf8"
)

// line is a buffer that ends in a record under construction.
type line []byte

func begin(l line, kind Kind) line { return append(append(append(l, `{"`...), keys[kind]...), `":`...) }

func (l line) end() line { return append(l, "}\n"...) }

func (l line) key(name string) line { return append(append(append(l, `,"`...), name...), `":`...) }

func (l line) int(n int64) line { return strconv.AppendInt(l, n, 10) }

func (l line) uint(n uint64) line { return strconv.AppendUint(l, n, 10) }

func (l line) model(model string) line { return append(append(l, '"').escape(model, true), '"') }

func (l line) group(model, group string) line {
	l = append(l, '"').escape(model, true)
	return append(append(l, '/').escape(group, false), '"')
}

func (l line) groups(model string, groups []string) line {
	l = append(l, '[')
	for i, group := range groups {
		if i > 0 {
			l = append(l, ',')
		}
		l = l.group(model, group)
	}
	return append(l, ']')
}

// escape percent-encodes what a JSON string cannot hold as it is, and a model's
// slashes. Distinct names so stay distinct, whatever bytes they are made of.
func (l line) escape(name string, isModel bool) line {
	const hex = "0123456789ABCDEF"
	for len(name) > 0 {
		r, size := utf8.DecodeRuneInString(name)
		if r < ' ' || r == '"' || r == '\\' || r == '%' || r == '/' && isModel || r == utf8.RuneError && size == 1 {
			l = append(l, '%', hex[name[0]>>4], hex[name[0]&15])
		} else {
			l = append(l, name[:size]...)
		}
		name = name[size:]
	}
	return l
}
