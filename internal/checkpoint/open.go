package checkpoint

import (
	"cmp"
	"context"
	"io"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/text"
)

// parallelFiles is how many headers are read at once. The time goes to waiting
// for disks and networks, so it does not follow the number of cores.
const parallelFiles = 16

// Source is an open weight file.
type Source interface {
	io.ReaderAt
	io.Closer
	Name() string
	Size() int64
}

// Checkpoint is what the headers of a model's files say.
type Checkpoint struct {
	Name     string            // short: the folder, the file's stem, or org/name in the Hugging Face cache
	Format   string            // "safetensors" or "gguf"
	Tensors  []Tensor          // by file, then by offset; names are unique
	Metadata map[string]string // scalars and short strings; arrays and long strings are summarised
	Warnings []string          // what was odd, but no reason to refuse
}

// Open reads and validates the headers of the model at path: a weight file, one
// of its shards, an index, a folder, or a repository's folder in the Hugging
// Face cache.
//
// It calls open once for each weight file, from several goroutines. The caller
// closes the sources; on error, Open has closed them. The error matches
// [io/fs.ErrNotExist] if path is absent, and [ErrInvalid] if it holds no sound model.
func Open[S Source](ctx context.Context, path string, open func(path string) (S, error)) (*Checkpoint, []S, error) {
	return openWith(ctx, resolve, path, open)
}

// OpenAlone is [Open] for just the weight file at path, which may be a shard, or hold no tensor.
func OpenAlone[S Source](ctx context.Context, path string, open func(path string) (S, error)) (*Checkpoint, []S, error) {
	return openWith(ctx, resolveAlone, path, open)
}

func openWith[S Source](ctx context.Context, resolve func(path string) (*layout, error), path string, open func(path string) (S, error)) (*Checkpoint, []S, error) {
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
	l, err := resolve(path)
	if err != nil {
		return nil, nil, printable{err}
	}
	sources, opened := make([]S, len(l.files)), make([]bool, len(l.files))
	c, err := l.read(ctx, func(file int) (_ Source, err error) {
		sources[file], err = open(l.path(file))
		opened[file] = err == nil
		return sources[file], err
	})
	if err != nil {
		for i, source := range sources {
			if opened[i] {
				_ = source.Close() // only read from, and err says more
			}
		}
		return nil, nil, printable{err}
	}
	c.Name = text.Safe(l.name())
	for i, warning := range c.Warnings {
		c.Warnings[i] = text.Safe(warning)
	}
	return c, sources, nil
}

// read joins the headers of l's files. Of several errors it returns that of the
// first file, so that the same folder always gets the same message.
func (l *layout) read(ctx context.Context, open func(file int) (Source, error)) (*Checkpoint, error) {
	var model tally
	read := func(file int) (*header, error) {
		source, err := open(file)
		if err != nil {
			return nil, err
		}
		h, err := readHeader(source, source.Size(), &model)
		if err == nil {
			err = model.addData(h.tensors)
		}
		if err != nil {
			return nil, inFile(l.path(file), err)
		}
		return h, nil
	}

	headers, errs := make([]*header, len(l.files)), make([]error, len(l.files))
	readers, running := errgroup.WithContext(ctx)
	readers.SetLimit(parallelFiles)
	for file := 0; file < len(l.files) && running.Err() == nil; file++ {
		readers.Go(func() error {
			headers[file], errs[file] = read(file)
			return errs[file]
		})
	}
	if err := readers.Wait(); err != nil || ctx.Err() != nil {
		return nil, cmp.Or(ctx.Err(), cmp.Or(errs...))
	}
	return l.join(headers)
}
