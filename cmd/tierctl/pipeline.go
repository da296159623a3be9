package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/internal/size"
)

// variantFlag is that of the commands which take a diffusers pipeline whole.
type variantFlag string

func (v *variantFlag) define(cmd *cobra.Command) {
	cmd.Flags().StringVar((*string)(v), "variant", "", "the `NAME` of the weights to take of a pipeline, such as fp16 (default the plain ones)")
}

// find returns the pipeline at path, or nil if path is a single model.
func (v variantFlag) find(ctx context.Context, con *console, path string, opts remote.Options) (*checkpoint.Pipeline, error) {
	p, err := remote.FindPipeline(ctx, path, string(v), opts)
	if err != nil {
		return nil, err
	}
	return p, v.accept(con, p)
}

// accept passes on a pipeline's warnings, and refuses a variant of what is none.
func (v variantFlag) accept(con *console, p *checkpoint.Pipeline) error {
	if p != nil {
		con.warn(p.Warnings...)
	} else if v != "" {
		return fmt.Errorf("--variant %s needs a pipeline, a folder with model_index.json; for a variant of one model, give the path of its file or index", v)
	}
	return nil
}

// modelPaths returns the paths of a pipeline's components or, without one, path itself.
func modelPaths(p *checkpoint.Pipeline, path string) (paths []string) {
	if p == nil {
		return []string{path}
	}
	for _, c := range p.Components {
		paths = append(paths, c.Path)
	}
	return paths
}

// component starts what a report says of one of a pipeline's models.
type component struct {
	checkpoint.Component
	Bytes int64 `json:"bytes"`
}

// qualify makes the name of a tensor or group unique in the pipeline.
func (c component) qualify(name string) string { return c.Name + "/" + name }

// componentHeadings and cells start the rows of a table of components.
func componentHeadings(more ...string) []string {
	return append([]string{"COMPONENT", "VARIANT", "SIZE"}, more...)
}

func (c component) cells(more ...string) []string {
	return append([]string{c.Name, cmp.Or(c.Variant, "-"), size.Format(c.Bytes)}, more...)
}

func totalCells(bytes int64, more ...string) []string {
	return append([]string{"all", "", size.Format(bytes)}, more...)
}
