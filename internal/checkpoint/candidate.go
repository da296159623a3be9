package checkpoint

import (
	"path/filepath"
	"slices"
	"strings"
)

// candidate is one way to read a model from a folder.
type candidate struct {
	kind   candidateKind
	name   string  // of its only or first file
	stem   string  // name without extensions and shard numbers
	shards []shard // those found, if it is a series

	index *index // once read, since choosing among candidates looks at it often
}

type candidateKind int

const (
	singleFile candidateKind = iota
	indexFile
	shardSeries
)

// Ranks of candidates, the likeliest to be the folder's model first.
const (
	rankStandard  = iota // model.safetensors, its shards or its index
	rankOther            // safetensors under any other name
	rankVariant          // the same weights again, for another loader or precision
	rankGGUF             // beside safetensors, a conversion of them
	rankCompanion        // something that is used with a model
)

var (
	companionWords = []string{"adapter_model", "mmproj", "imatrix", "optimizer", "tokenizer"}
	variantWords   = []string{"consolidated", ".fp16", ".bf16", ".fp32", ".non_ema"}
)

func (c *candidate) rank() int {
	name := strings.ToLower(c.name)
	switch {
	case containsAny(name, companionWords):
		return rankCompanion
	case strings.HasSuffix(name, ".gguf"):
		return rankGGUF
	case containsAny(name, variantWords):
		return rankVariant
	case c.stem == "model":
		return rankStandard
	}
	return rankOther
}

// layout lists the files that c needs, whether or not they are there.
func (c *candidate) layout(dir directory) (l *layout, err error) {
	l = &layout{dir: dir, files: []string{c.name}}
	switch c.kind {
	case indexFile:
		if c.index == nil {
			c.index, err = readIndex(dir, c.name)
		}
		if absent(err) {
			return l, nil // a broken link, reported like any missing file
		} else if err != nil {
			return nil, err
		}
		l.index, l.files = c.index, c.index.shards
	case shardSeries:
		if l.files, l.warnings, err = c.shards[0].names(c.shards); err != nil {
			return nil, inFile(dir.path(c.name), err)
		}
	}
	return l, nil
}

// complete reports whether all of c's files are there.
func (c *candidate) complete(dir directory) bool {
	if c.kind == shardSeries && len(c.shards) < c.shards[0].count {
		return false // without a search for as many files as a name claims
	}
	l, err := c.layout(dir)
	if err != nil {
		return false
	}
	missing, err := dir.missing(l.files)
	return err == nil && len(missing) == 0
}

// lists reports whether c is an index that names the file.
func (c *candidate) lists(dir directory, name string) bool {
	if c.kind != indexFile {
		return false
	}
	l, err := c.layout(dir)
	return err == nil && slices.Contains(l.files, name)
}

// orphaned reports whether c is an index none of whose shards is there.
func (c *candidate) orphaned(dir directory) bool {
	if c.kind != indexFile {
		return false
	}
	l, err := c.layout(dir)
	if err != nil {
		return false
	}
	missing, _ := dir.missing(l.files) // an error comes again if c is chosen
	return len(missing) == len(l.files)
}

// genuine reports whether c's first file holds what its name promises.
func (c *candidate) genuine(dir directory) bool {
	head, err := readHead(dir, c.name)
	return err == nil && (sniff(head) != "" || c.kind == indexFile && looksLikeJSON(head))
}

func isWeightName(name string) bool {
	ext := strings.ToLower(filepath.Ext(name))
	return ext == ".safetensors" || ext == ".gguf"
}

// isIndexName allows for a variant, as in model.safetensors.index.fp16.json.
func isIndexName(name string) bool {
	name = strings.ToLower(name)
	return strings.Contains(name, ".safetensors.") && strings.Contains(name, ".index.") && strings.HasSuffix(name, ".json")
}

// stemOf drops the extensions of weights and indexes, and no others: in
// "Qwen2.5-7B", ".5-7B" is none.
func stemOf(name string) string {
	for slices.Contains([]string{".safetensors", ".gguf", ".index", ".json"}, strings.ToLower(filepath.Ext(name))) {
		name = strings.TrimSuffix(name, filepath.Ext(name))
	}
	return name
}

func containsAny(s string, words []string) bool {
	return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(s, word) })
}
