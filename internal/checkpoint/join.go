package checkpoint

import (
	"fmt"
	"maps"
	"slices"
)

const sameModel = "download all of the model's files again, from one revision"

// join makes one checkpoint of the headers of l's files.
func (l *layout) join(headers []*header) (*Checkpoint, error) {
	c := &Checkpoint{Format: headers[0].format, Metadata: make(map[string]string), Warnings: l.warnings}
	perFile := make([][]Tensor, len(headers))
	for file, h := range headers {
		if err := l.checkPart(file, h, headers[0]); err != nil {
			return nil, inFile(l.path(file), err)
		}
		for i := range h.tensors {
			h.tensors[i].File = file
		}
		perFile[file] = h.tensors
		for _, warning := range h.warnings {
			c.Warnings = append(c.Warnings, l.path(file)+": "+warning)
		}
	}
	for _, h := range slices.Backward(headers) {
		maps.Copy(c.Metadata, h.metadata) // the first file has the last word
	}
	if c.Tensors = perFile[0]; len(perFile) > 1 {
		c.Tensors = slices.Concat(perFile...)
	}

	var err error
	if l.index != nil {
		err = l.obeyIndex(c)
	} else if len(headers) > 1 {
		err = l.checkDistinct(c.Tensors)
	}
	if err != nil {
		return nil, err
	}
	if want := headers[0].number("split.tensors.count"); c.Format == formatGGUF && len(headers) > 1 && want != 0 && want != len(c.Tensors) {
		return nil, inFile(l.path(0), refuse(sameModel, "the parts hold %d tensors, but split.tensors.count is %d", len(c.Tensors), want))
	}
	if len(c.Tensors) == 0 && !l.alone {
		return nil, inFile(l.path(0), refuse("give the file that holds the model's weights", "the file holds no tensors"))
	}
	return c, nil
}

// checkPart checks that a file belongs with the first, at its place.
func (l *layout) checkPart(file int, h, first *header) error {
	switch {
	case h.format != first.format:
		return refuse(sameModel, "the file is %s, but %s is %s", h.format, l.files[0], first.format)
	case h.format == formatGGUF && !l.alone:
		return h.checkSplit(file, len(l.files))
	}
	return nil
}

func (l *layout) checkDistinct(tensors []Tensor) error {
	name, ok := repeatedName(tensors)
	if !ok {
		return nil
	}
	var files []string
	for _, t := range tensors {
		if t.Name == name {
			files = append(files, l.files[t.File])
		}
	}
	return inFile(l.dir.String(), refuse(sameModel, "duplicate tensor %q is in %s, and no index says which to use", name, list(files)))
}

// obeyIndex drops the copies of tensors that the index places in another shard,
// and checks that all it lists are there. Tensors it does not list are kept, as
// transformers keeps them.
func (l *layout) obeyIndex(c *Checkpoint) error {
	var unlisted, dropped []Tensor
	c.Tensors = slices.DeleteFunc(c.Tensors, func(t Tensor) bool {
		shard, listed := l.index.shardOf[t.Name]
		if !listed {
			unlisted = append(unlisted, t)
		} else if shard != l.files[t.File] {
			dropped = append(dropped, t)
		}
		return listed && shard != l.files[t.File]
	})
	if len(c.Tensors)-len(unlisted) < len(l.index.shardOf) {
		absent := maps.Clone(l.index.shardOf)
		for _, t := range c.Tensors {
			delete(absent, t.Name)
		}
		name := slices.MinFunc(slices.Collect(maps.Keys(absent)), compareNatural)
		return inFile(l.index.path, refuse(sameModel, "tensor %q is missing from %s, where the index places it (%d missing in all)",
			name, absent[name], len(absent)))
	}
	if len(unlisted) > 0 {
		c.Warnings = append(c.Warnings, fmt.Sprintf("%s: the index omits %d of the shards' tensors, such as %q; they are loaded too",
			l.index.path, len(unlisted), unlisted[0].Name))
	}
	if len(dropped) > 0 {
		c.Warnings = append(c.Warnings, fmt.Sprintf("%s: %d of the shards' tensors, such as %q, are second copies; those that the index names are used, where transformers takes the last",
			l.index.path, len(dropped), dropped[0].Name))
	}
	return l.checkDistinct(unlisted)
}
