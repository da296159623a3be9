package text

import (
	"bytes"
	"encoding/binary"
	"unicode/utf16"
	"unicode/utf8"
)

// Decode returns a file's text as UTF-8 with no byte-order mark. It knows UTF-16
// and UTF-32, as PowerShell and Notepad write them, by their mark, and UTF-16 also
// by starting with two ASCII characters. Anything else is left as it is.
func Decode(data []byte) []byte {
	starts := func(mark string) bool { return bytes.HasPrefix(data, []byte(mark)) }
	switch {
	case starts("\xff\xfe\x00\x00"):
		data = fromUTF32(data, binary.LittleEndian)
	case starts("\x00\x00\xfe\xff"):
		data = fromUTF32(data, binary.BigEndian)
	case starts("\xff\xfe"), startsAsASCII(data, binary.LittleEndian):
		data = fromUTF16(data, binary.LittleEndian)
	case starts("\xfe\xff"), startsAsASCII(data, binary.BigEndian):
		data = fromUTF16(data, binary.BigEndian)
	}
	return bytes.TrimPrefix(data, []byte("\uFEFF"))
}

func startsAsASCII(data []byte, order binary.ByteOrder) bool {
	ascii := func(unit uint16) bool { return 0 < unit && unit < utf8.RuneSelf }
	return len(data) >= 4 && ascii(order.Uint16(data)) && ascii(order.Uint16(data[2:]))
}

func fromUTF16(data []byte, order binary.ByteOrder) []byte {
	out := make([]byte, 0, len(data)/2+utf8.UTFMax)
	for ; len(data) >= 2; data = data[2:] {
		r := rune(order.Uint16(data))
		if utf16.IsSurrogate(r) && len(data) >= 4 {
			if pair := utf16.DecodeRune(r, rune(order.Uint16(data[2:]))); pair != utf8.RuneError {
				r, data = pair, data[2:]
			}
		}
		out = utf8.AppendRune(out, r)
	}
	return out
}

func fromUTF32(data []byte, order binary.ByteOrder) []byte {
	out := make([]byte, 0, len(data)/4+utf8.UTFMax)
	for ; len(data) >= 4; data = data[4:] {
		out = utf8.AppendRune(out, rune(order.Uint32(data)))
	}
	return out
}
