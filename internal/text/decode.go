package text

import (
	"bytes"
	"encoding/binary"
	"io"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
	"golang.org/x/text/transform"
)

// headBytes is how much of a text's start tells its encoding.
const headBytes = 4

// Decode returns a file's text as UTF-8 with no byte-order mark. It knows UTF-16
// and UTF-32, as PowerShell and Notepad write them, by their mark, and UTF-16 also
// by starting with two ASCII characters. Anything else is left as it is, and not copied.
func Decode(data []byte) []byte {
	if enc, unit := encodingOf(data); enc != encoding.Nop {
		whole := data[:len(data)-len(data)%unit] // less a newline that a Unix tool appended
		data, _ = enc.NewDecoder().Bytes(whole)  // what is malformed becomes U+FFFD, not an error
	}
	return bytes.TrimPrefix(data, []byte("\uFEFF"))
}

// NewReader returns the text in src as UTF-8. It knows the encodings that [Decode]
// does, but leaves a byte-order mark in, as U+FEFF.
func NewReader(src io.Reader) io.Reader { return transform.NewReader(src, new(streamDecoder)) }

// streamDecoder becomes the decoder that its first bytes call for.
type streamDecoder struct{ chosen transform.Transformer }

func (d *streamDecoder) Reset() { d.chosen = nil }

func (d *streamDecoder) Transform(dst, src []byte, atEOF bool) (nDst, nSrc int, err error) {
	if d.chosen == nil {
		if len(src) < headBytes && !atEOF {
			return 0, 0, transform.ErrShortSrc
		}
		enc, _ := encodingOf(src)
		d.chosen = enc.NewDecoder()
	}
	return d.chosen.Transform(dst, src, atEOF)
}

// encodingOf returns a text's encoding, and the bytes in one of its units.
// [unicode.BOMOverride] will not do: it takes UTF-32 for UTF-16, and needs a mark.
func encodingOf(head []byte) (enc encoding.Encoding, unit int) {
	starts := func(mark string) bool { return bytes.HasPrefix(head, []byte(mark)) }
	switch {
	case starts("\xff\xfe\x00\x00"):
		return utf32.UTF32(utf32.LittleEndian, utf32.IgnoreBOM), 4
	case starts("\x00\x00\xfe\xff"):
		return utf32.UTF32(utf32.BigEndian, utf32.IgnoreBOM), 4
	case starts("\xff\xfe"), startsAsASCII(head, binary.LittleEndian):
		return unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM), 2
	case starts("\xfe\xff"), startsAsASCII(head, binary.BigEndian):
		return unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM), 2
	}
	return encoding.Nop, 1
}

func startsAsASCII(head []byte, order binary.ByteOrder) bool {
	ascii := func(unit uint16) bool { return 0 < unit && unit < utf8.RuneSelf }
	return len(head) >= headBytes && ascii(order.Uint16(head)) && ascii(order.Uint16(head[2:]))
}
