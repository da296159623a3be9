package remote

import (
	"context"
	"path"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/origin"
)

// FindPipeline is [checkpoint.FindPipeline] for a URL or a local path.
func FindPipeline(ctx context.Context, path, variant string, opts Options) (*checkpoint.Pipeline, error) {
	if !origin.IsURL(path) {
		return checkpoint.FindPipeline(path, variant)
	}
	p, accessories, err := OpenPipeline(ctx, path, variant, opts)
	if p == nil {
		return nil, err
	}
	return p, accessories.Close()
}

// OpenPipeline returns the pipeline at url, and its accessories as a model with no tensors. Both are nil if url is no pipeline.
func OpenPipeline(ctx context.Context, url, variant string, opts Options) (p *checkpoint.Pipeline, accessories *Model, err error) {
	if !checkpoint.MayBePipeline(url) {
		return nil, nil, nil
	}
	m, err := openWith(ctx, checkpoint.PipelineFolder(url), opts, func(m *Model, tree checkpoint.Listing) (err error) {
		m.Checkpoint = new(checkpoint.Checkpoint)
		p, err = checkpoint.FindListedPipeline(tree, variant, func(name string) (checkpoint.Source, error) {
			return m.newFile(m.objects[name]), nil
		})
		if p != nil {
			m.Name = p.Name
			for _, name := range p.Accessories {
				m.Files = append(m.Files, m.newFile(m.objects[path.Join(tree.Path, name)]))
			}
		}
		return err
	})
	if err != nil || p == nil {
		return nil, nil, err
	}
	p.Warnings = append(m.Warnings, p.Warnings...)
	return p, m, nil
}
