// Package jsonscan walks a JSON text in one pass. Unlike encoding/json it hands
// over every key as written, so that callers can refuse repeats and tell case
// apart, and it allocates only for strings that hold escapes.
package jsonscan

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// MaxDepth is how deeply objects and arrays may nest.
const MaxDepth = 32

// Scanner reads values from a text. The strings it returns share the text's memory.
type Scanner struct {
	text       string
	pos, depth int
}

// New returns a Scanner at the start of text.
func New(text string) *Scanner { return &Scanner{text: text} }

// Peek returns the first byte of the next token, or 0 at the end of the text.
func (s *Scanner) Peek() byte {
	for ; s.pos < len(s.text); s.pos++ {
		if c := s.text[s.pos]; c != ' ' && c != '\n' && c != '\r' && c != '\t' {
			return c
		}
	}
	return 0
}

// Line returns the number of the line that the Scanner has reached.
func (s *Scanner) Line() int { return 1 + strings.Count(s.text[:s.pos], "\n") }

// End checks that only whitespace is left.
func (s *Scanner) End() error {
	if s.Peek(); s.pos < len(s.text) {
		return s.expected("the end of the JSON")
	}
	return nil
}

// Object reads an object. It calls field with each key, and field must read the value.
func (s *Scanner) Object(field func(key string) error) error {
	return s.sequence('{', '}', func() error {
		key, err := s.Text()
		if err != nil {
			return err
		}
		if !s.take(':') {
			return s.expected("':'")
		}
		return field(key)
	})
}

// Array reads an array. It calls element at each value, which element must read.
func (s *Scanner) Array(element func() error) error {
	return s.sequence('[', ']', element)
}

func (s *Scanner) sequence(opening, closing byte, item func() error) error {
	if !s.take(opening) {
		return s.expected(strconv.QuoteRune(rune(opening)))
	}
	if s.depth++; s.depth > MaxDepth {
		return fmt.Errorf("nesting is deeper than the limit of %d", MaxDepth)
	}
	for first := true; !s.take(closing); first = false {
		if !first && !s.take(',') {
			return s.expected(fmt.Sprintf("',' or %q", closing))
		}
		if s.Peek() == closing {
			return fmt.Errorf("a comma stands before the %q at byte %d, which JSON forbids", closing, s.pos)
		}
		if err := item(); err != nil {
			return err
		}
	}
	s.depth--
	return nil
}

// Text reads a string.
func (s *Scanner) Text() (string, error) {
	if s.Peek() != '"' {
		return "", s.expected("a string")
	}
	plain := true
	for i := s.pos + 1; i < len(s.text); i++ {
		switch c := s.text[i]; {
		case c == '"':
			return s.unquote(s.text[s.pos:i+1], plain)
		case c == '\\':
			plain = false
			i++
		case c < ' ':
			plain = false
		}
	}
	s.pos = len(s.text)
	return "", s.expected("a closing quote")
}

func (s *Scanner) unquote(literal string, plain bool) (string, error) {
	if !utf8.ValidString(literal) {
		return "", fmt.Errorf("the string at byte %d is not UTF-8", s.pos)
	}
	value := literal[1 : len(literal)-1]
	if !plain {
		var decoded string
		if err := json.Unmarshal([]byte(literal), &decoded); err != nil {
			return "", fmt.Errorf("the string at byte %d: %w", s.pos, err)
		}
		if hasLoneSurrogate(value) { // encoding/json would put U+FFFD in its place, and so change a name
			return "", fmt.Errorf("the string at byte %d has half of a surrogate pair", s.pos)
		}
		value = decoded
	}
	s.pos += len(literal)
	return value, nil
}

// hasLoneSurrogate takes what is between the quotes of a valid string.
func hasLoneSurrogate(text string) bool {
	for {
		_, escape, found := strings.Cut(text, `\`)
		if !found {
			return false
		}
		unit := codeUnit(escape)
		if text = escape[1:]; !utf16.IsSurrogate(unit) {
			continue
		}
		next, escaped := strings.CutPrefix(escape[len("uD800"):], `\`)
		if !escaped || utf16.DecodeRune(unit, codeUnit(next)) == utf8.RuneError {
			return true
		}
		text = next
	}
}

// codeUnit returns the value of a valid escape such as u00e9, and 0 for any other kind.
func codeUnit(escape string) rune {
	if escape[0] != 'u' {
		return 0
	}
	unit, _ := strconv.ParseUint(escape[1:5], 16, 16)
	return rune(unit)
}

// Count reads a whole number that is not negative.
func (s *Scanner) Count() (int64, error) {
	word := s.word()
	n, err := strconv.ParseUint(word, 10, 63)
	if err != nil || len(word) > 1 && word[0] == '0' {
		return 0, s.expected("a whole number from 0 to 2^63-1")
	}
	s.pos += len(word)
	return int64(n), nil
}

// Raw reads any value and returns it as written.
func (s *Scanner) Raw() (string, error) {
	first := s.Peek()
	start := s.pos
	var err error
	switch first {
	case '{':
		err = s.Object(func(string) error { return s.Skip() })
	case '[':
		err = s.Array(s.Skip)
	case '"':
		_, err = s.Text()
	default:
		word := s.word()
		if !json.Valid([]byte(word)) {
			return "", s.expected("a value")
		}
		s.pos += len(word)
	}
	return s.text[start:s.pos], err
}

// Skip reads any value and drops it.
func (s *Scanner) Skip() error {
	_, err := s.Raw()
	return err
}

// word returns the number or literal that comes next, without taking it.
func (s *Scanner) word() string {
	s.Peek()
	end := s.pos
	for end < len(s.text) && strings.IndexByte(",]} \n\r\t", s.text[end]) < 0 {
		end++
	}
	return s.text[s.pos:end]
}

func (s *Scanner) take(c byte) bool {
	if s.Peek() != c {
		return false
	}
	s.pos++
	return true
}

func (s *Scanner) expected(what string) error {
	if s.pos == len(s.text) {
		return fmt.Errorf("the JSON is truncated: expected %s at byte %d", what, s.pos)
	}
	return fmt.Errorf("expected %s at byte %d, found %.12q", what, s.pos, s.text[s.pos:])
}
