package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/zeebo/xxh3"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/tiered"
)

type inspectedComponent struct {
	component
	Files   int `json:"files"`
	Groups  int `json:"groups"`
	Tensors int `json:"tensors"`

	types string
}

// inspectPipeline describes the components as one checkpoint, in which each name starts with its component's.
func (r *inspectReport) inspectPipeline(ctx context.Context, con *console, p *checkpoint.Pipeline, opts tiered.Options) error {
	r.Info = &tiered.Info{Name: p.Name, Metadata: map[string]string{}, Warnings: slices.Clone(p.Warnings)}
	var versions []byte
	for _, each := range p.Components {
		info, err := tiered.InspectWith(ctx, each.Path, opts)
		if err != nil {
			return err
		}
		con.warn(info.Warnings...)
		r.add(component{each, info.Bytes}, info)
		versions = fmt.Appendln(versions, each.Name, info.Version)
	}
	r.Version = fmt.Sprintf("%x", xxh3.Hash128(versions).Bytes())
	return nil
}

func (r *inspectReport) add(c component, info *tiered.Info) {
	r.Components = append(r.Components, inspectedComponent{c, len(info.Files), len(info.Groups), len(info.Tensors), describeTypes(info.Tensors)})
	r.Format, r.Bytes = info.Format, r.Bytes+info.Bytes
	r.Files, r.Warnings = append(r.Files, info.Files...), append(r.Warnings, info.Warnings...)
	for _, t := range info.Tensors {
		t.Name = c.qualify(t.Name)
		r.Tensors = append(r.Tensors, t)
	}
	for _, g := range info.Groups {
		g.Name = c.qualify(g.Name)
		r.Groups = append(r.Groups, g)
	}
	for key, value := range info.Metadata {
		r.Metadata[c.qualify(key)] = value
	}
}

func (r inspectReport) renderComponents(p *page) {
	if len(r.Components) == 0 {
		return
	}
	rows := [][]string{componentHeadings("FILES", "GROUPS", "TENSORS")}
	for _, c := range r.Components {
		rows = append(rows, c.cells(strconv.Itoa(c.Files), strconv.Itoa(c.Groups), c.types))
	}
	p.table("llrrrl", append(rows, totalCells(r.Bytes, strconv.Itoa(len(r.Files)), strconv.Itoa(len(r.Groups)))))
}
