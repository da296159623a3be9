package checkpoint

import (
	"cmp"
	"path"
	"regexp"
	"slices"
	"strings"
)

var (
	// helperArchitectures propose tokens to another model, or encode its images.
	helperArchitectures = regexp.MustCompile(`(?i)^clip$|eagle|dflash|medusa|draft|mtp|assistant`)
	// draftWord is all that a name is trusted for: whole models are called Eagle and MTP too.
	draftWord = regexp.MustCompile(`(?i)(^|[^a-z])draft(er)?([^a-z]|$)`)
)

// narrowGGUF drops the files that serve another model, and then prefers one that is named as the folder is.
func (f *folder) narrowGGUF(cs []*candidate) []*candidate {
	models := 0
	cs = prefer(cs, func(c *candidate) bool {
		if models > 1 { // it is a tie already, and a repository may have dozens of large headers
			return true
		}
		h, err := headerOf(f.dir, c.name)
		if err != nil { // a damaged model must be reported, not lose to its draft
			return true
		}
		if h.servesAnother() {
			return false
		}
		models++
		return true
	})
	cs = prefer(cs, func(c *candidate) bool { return !draftWord.MatchString(c.stem) })
	return prefer(cs, func(c *candidate) bool { return strings.EqualFold(c.stem, path.Base(f.dir.modelName())) })
}

func headerOf(dir directory, name string) (*header, error) {
	source, err := dir.open(name)
	if err != nil {
		return nil, err
	}
	defer source.Close()
	return readHeader(source, source.Size(), new(tally))
}

// servesAnother reports whether a GGUF file says, or shows by what it lacks, that it is no model by itself.
func (h *header) servesAnother() bool {
	architecture := h.metadata["general.architecture"]
	if slices.Contains([]string{"adapter", "mmproj", "imatrix"}, h.metadata["general.type"]) ||
		helperArchitectures.MatchString(architecture) ||
		draftWord.MatchString(cmp.Or(h.metadata["general.name"], h.metadata["general.basename"])) {
		return true
	}
	has := func(prefix string) bool {
		return slices.ContainsFunc(h.tensors, func(t Tensor) bool { return strings.HasPrefix(t.Name, prefix) })
	}
	// A draft borrows its model's embeddings, or is only the layers that follow the model's last.
	return h.number("split.count") <= 1 && has("blk.") && (!has("token_embd.") || !has("blk.0."))
}
