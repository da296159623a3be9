package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/text"
)

func verifyCommand(con *console) *cobra.Command {
	var flags storeFlags
	cmd := &cobra.Command{
		Use:   "verify PATH",
		Short: "Check that a store delivers a checkpoint's exact bytes",
		Long: `Verify leases every group, reads it back from the top tier, and compares it with
a plain read of the files, on each device in turn.
With --json it lists each tensor's SHA-256.`,
		Example: "  tierctl verify /models/llama --vram 2GiB --ram 2GiB",
		Args:    onePath,
		RunE: func(cmd *cobra.Command, args []string) error {
			var r verifyReport
			err := flags.withEngine(cmd.Context(), con, args[0], func(e *engine) error {
				if flags.pack { // or only the raw path would be checked
					if err := e.packNow(cmd.Context(), con); err != nil {
						return err
					}
				}
				opts, err := flags.cache.reading(con)
				if err != nil {
					return err
				}
				files, err := openPlain(cmd.Context(), args[0], opts)
				if err != nil {
					return err
				}
				r, err = verify(cmd.Context(), con, e, files.read)
				if wrong, ok := errors.AsType[mismatchError](err); ok {
					err = fmt.Errorf("%s: %w", text.Safe(files.files[files.tensors[wrong.tensor].File].Name()), err)
				}
				return errors.Join(err, files.Close())
			})
			if err != nil {
				return err
			}
			return con.print(r)
		},
	}
	flags.define(cmd)
	flags.defineSchedule(cmd)
	return cmd
}

type verifyReport struct {
	setup
	Seconds float64  `json:"seconds"`
	Tensors []digest `json:"tensors"`
}

func verify(ctx context.Context, con *console, e *engine, source original) (verifyReport, error) {
	r := verifyReport{setup: e.setup()}
	bar := con.progress("verifying on "+r.Device, r.Bytes*int64(len(e.replicas)))
	defer bar.end()
	for _, replica := range e.replicas {
		c := newChecker(e.info.Tensors, source)
		p, err := replica.pass(ctx, bar, func(w weights) error { return c.check(ctx, w) })
		if err != nil {
			return r, fmt.Errorf("verifying on %s: %w", replica.view.Devices()[0], err)
		}
		r.Seconds += p.Seconds
		if r.Tensors, err = c.digests(); err != nil {
			return r, err
		}
	}
	return r, nil
}

func (r verifyReport) render(p *page) {
	r.setup.render(p)
	p.linef("")
	p.linef("Verified %s (%s) in %s: every byte matches the files.",
		count(len(r.Tensors), "tensor"), size.Format(r.Bytes), brief(time.Duration(r.Seconds*1e9)))
}

// plainFiles reads a checkpoint through os.File, sharing only the header parser with the store.
// A remote one has no plain files, so it is opened a second time.
type plainFiles struct {
	files   []checkpoint.Source
	tensors map[string]*checkpoint.Tensor
}

type plainFile struct {
	*os.File
	size int64
}

func (f plainFile) Size() int64 { return f.size }

func openPlainFile(path string) (checkpoint.Source, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	f, err := os.Open(path)
	return plainFile{f, info.Size()}, err
}

func openOriginals(ctx context.Context, path string, opts remote.Options) (*checkpoint.Checkpoint, []checkpoint.Source, error) {
	if !origin.IsURL(path) {
		return checkpoint.Open(ctx, path, openPlainFile)
	}
	opts.Logger = nil // the store gives the same warnings
	ckpt, opened, err := remote.OpenPath(ctx, path, opts)
	files := make([]checkpoint.Source, len(opened))
	for i, f := range opened {
		files[i] = f
	}
	return ckpt, files, err
}

func openPlain(ctx context.Context, path string, opts remote.Options) (*plainFiles, error) {
	ckpt, files, err := openOriginals(ctx, path, opts)
	if err != nil {
		return nil, err
	}
	p := &plainFiles{files, make(map[string]*checkpoint.Tensor, len(ckpt.Tensors))}
	for i, t := range ckpt.Tensors {
		p.tensors[t.Name] = &ckpt.Tensors[i]
	}
	return p, nil
}

func (p *plainFiles) read(tensor string, off int64, dst []byte) error {
	t, ok := p.tensors[tensor]
	if !ok {
		return fmt.Errorf(`tensor "%s" has left the checkpoint; try again when nothing is writing to it`, text.Safe(tensor))
	}
	f := p.files[t.File]
	if _, err := f.ReadAt(dst, t.Offset+off); err != nil {
		return fmt.Errorf("reading %s for comparison: %w; try again when nothing is writing to it", text.Safe(f.Name()), err)
	}
	return nil
}

func (p *plainFiles) Close() (err error) {
	for _, f := range p.files {
		err = errors.Join(err, f.Close())
	}
	return err
}
