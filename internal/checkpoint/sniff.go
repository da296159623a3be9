package checkpoint

import (
	"bytes"
	"encoding/binary"
	"slices"
	"unicode"

	"github.com/tierstore/tierstore/internal/text"
)

// sniffBytes is how much of a file's start is enough to tell what it is.
const sniffBytes = 512

const (
	utf8BOM   = "\xef\xbb\xbf"
	jsonSpace = " \t\r\n"

	giveWeights = "give a safetensors or GGUF file, an index, or the folder that holds them"
	convert     = "convert it to safetensors, or download the model's safetensors or GGUF files"
	unpack      = "unpack it first"
)

// sniff returns the format of a file that starts with head, or "".
func sniff(head []byte) string {
	if bytes.HasPrefix(head, []byte("GGUF")) {
		return formatGGUF
	}
	// safetensors has no magic number, only a length and then a JSON object. One
	// of the two may be corrupt, and the parser has the better words for that.
	if len(head) < 8 {
		return ""
	}
	length, json := binary.LittleEndian.Uint64(head), head[8:min(len(head), 16)]
	plausible := 0 < length && length <= maxSafetensorsHeader
	if plausible && (isText(json) || json[0] == '{') || !isText(head[:8]) && bytes.HasPrefix(json, []byte(`{"`)) {
		return formatSafetensors
	}
	return ""
}

// impostor is a kind of file that people find in place of weights.
type impostor struct {
	what, remedy string
	magics       []string
}

var impostors = []impostor{
	{"a Git LFS pointer, not the file it stands for", "run `git lfs pull` in its repository, or download it with `hf download`",
		[]string{"version https://git-lfs", "version https://hawser"}},
	{"a git-annex pointer, not the file it stands for", "run `git annex get` on it", []string{"/annex/objects/"}},
	{"a link that was saved as text", "copy the model again, following links (`cp -L`)", []string{"../"}},
	{"a Python pickle, which is never loaded because it can run code", convert,
		[]string{"\x80\x02", "\x80\x03", "\x80\x04", "\x80\x05"}},
	{"a zip archive", "unpack it or, if it is a PyTorch pickle, convert it to safetensors", []string{"PK\x03\x04"}},
	{"a gzip archive", unpack, []string{"\x1f\x8b"}},
	{"a zstd archive", unpack, []string{"\x28\xb5\x2f\xfd"}},
	{"an xz archive", unpack, []string{"\xfd7zXZ"}},
	{"an HDF5 (Keras) file", convert, []string{"\x89HDF"}},
	{"a NumPy array", convert, []string{"\x93NUMPY"}},
	{"in a GGML format that came before GGUF", "convert it to GGUF", []string{"lmgg", "fmgg", "tjgg", "algg"}},
}

// recognise refuses a file that starts with head if it is of a known kind
// that is neither weights nor an index.
func recognise(head []byte) error {
	switch {
	case len(head) == 0:
		return refuse(downloadAgain, "the file is empty")
	case len(bytes.TrimLeft(head, "\x00")) == 0:
		return refuse(downloadAgain, "the file starts with nothing but zeros, as an unfinished download does")
	case bytes.HasPrefix(head, []byte("PK")) && bytes.Contains(head, []byte(".pkl")):
		return refuse(convert, "the file is a PyTorch pickle, which is never loaded because it can run code")
	case isText(head) && bytes.HasPrefix(trimText(head), []byte("<")):
		return refuse("check the address and your access to the model, and download it again",
			"the file is a web page (HTML or XML), probably an error or login page")
	}
	start := trimText(head)
	for _, kind := range impostors {
		if slices.ContainsFunc(kind.magics, func(magic string) bool { return bytes.HasPrefix(start, []byte(magic)) }) {
			return refuse(kind.remedy, "the file is %s", kind.what)
		}
	}
	return nil
}

// notWeights says what a file is that sniff found to be of neither format.
func notWeights(head []byte) error {
	if err := recognise(head); err != nil {
		return err
	}
	switch {
	case looksLikeJSON(head):
		return refuse(giveWeights, "the file is JSON text, not weights: %.80q", trimText(head))
	case len(head) < 8:
		return refuse(downloadAgain, "the file is truncated: %d bytes are too few for any header", len(head))
	case isText(head):
		return refuse(giveWeights, "the file is text, not weights: %.80q", trimText(head))
	}
	return refuse(giveWeights, "the file is neither safetensors nor GGUF, or its header is corrupt: it starts with % x", head[:min(len(head), 12)])
}

func trimText(head []byte) []byte {
	return bytes.TrimLeft(bytes.TrimPrefix(head, []byte(utf8BOM)), jsonSpace)
}

func looksLikeJSON(head []byte) bool {
	head = text.Decode(head)
	return isText(head) && bytes.HasPrefix(trimText(head), []byte("{"))
}

func isText(head []byte) bool {
	return !bytes.ContainsFunc(head, func(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) })
}
