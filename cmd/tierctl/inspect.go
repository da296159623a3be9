package main

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/tiered"
)

func inspectCommand(con *console) *cobra.Command {
	var r inspectReport
	var cache cacheFlags
	var variant variantFlag
	cmd := &cobra.Command{
		Use:   "inspect PATH",
		Short: "Show a checkpoint's groups, tensors and metadata",
		Long: `Inspect validates a checkpoint's headers and shows the groups that a store would
lend. It reads no weights and opens no device. With --json it lists everything.
A diffusers pipeline is shown whole, component by component.`,
		Example: "  tierctl inspect /models/llama --tensors",
		Args:    onePath,
		RunE: func(cmd *cobra.Command, args []string) error {
			reading, err := cache.reading(con)
			if err != nil {
				return err
			}
			pipeline, err := variant.find(cmd.Context(), con, args[0], reading)
			if err != nil {
				return err
			}
			opts := tiered.Options{CacheDir: reading.Cache.Dir, CacheSize: reading.Cache.Limit, Logger: reading.Logger}
			if pipeline != nil {
				err = r.inspectPipeline(cmd.Context(), con, pipeline, opts)
			} else if r.Info, err = tiered.InspectWith(cmd.Context(), args[0], opts); err == nil {
				con.warn(r.Warnings...)
			}
			if err != nil {
				return err
			}
			return con.print(r)
		},
	}
	cache.define(cmd)
	variant.define(cmd)
	cmd.Flags().BoolVar(&r.showTensors, "tensors", false, "list every tensor too")
	cmd.Flags().BoolVar(&r.showMetadata, "metadata", false, "list the metadata too")
	return cmd
}

type inspectReport struct {
	*tiered.Info
	Components []inspectedComponent `json:"components,omitempty"`

	showTensors, showMetadata bool
}

func (r inspectReport) render(p *page) {
	p.linef("Model    %s, %s in %s", r.Name, size.Format(r.Bytes), count(len(r.Groups), "group"))
	p.linef("Format   %s, %s", r.Format, count(len(r.Files), "file"))
	p.linef("Tensors  %s", describeTypes(r.Tensors))
	r.renderComponents(p)
	renderGroups(p, r.Groups)
	if r.showTensors {
		renderTensors(p, r.Tensors)
	}
	if r.showMetadata {
		renderMetadata(p, r.Metadata)
	}
}

// describeTypes returns such as "33 F32, 193 Q4_K".
func describeTypes(tensors []tiered.TensorInfo) string {
	if len(tensors) == 0 {
		return "none"
	}
	counts := make(map[string]int)
	for _, t := range tensors {
		counts[t.DType]++
	}
	var parts []string
	for _, dtype := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%d %s", counts[dtype], dtype))
	}
	return strings.Join(parts, ", ")
}

func renderGroups(p *page, groups []tiered.GroupInfo) {
	rows := [][]string{{"GROUP", "TENSORS", "SIZE", ""}}
	for len(groups) > 0 {
		g, n := groups[0], likeExperts(groups)
		row := []string{g.Name, strconv.Itoa(g.Tensors), size.Format(g.Bytes), ""}
		if n > 1 {
			_, last := cutNumber(groups[n-1].Name)
			row[0] += "-" + strconv.Itoa(last)
			row[3] = "each of " + count(n, "expert")
		}
		rows, groups = append(rows, row), groups[n:]
	}
	p.table("lrrl", rows)
}

// likeExperts returns how many of the first groups make one row: experts of one size, numbered in a run.
func likeExperts(groups []tiered.GroupInfo) int {
	next := groups[0]
	stem, first := cutNumber(next.Name)
	n := 1
	for ; next.Expert && first >= 0 && n < len(groups); n++ {
		if next.Name = stem + strconv.Itoa(first+n); groups[n] != next {
			break
		}
	}
	return n
}

// cutNumber splits "experts.12" into "experts." and 12. With no number it gives -1.
func cutNumber(name string) (stem string, number int) {
	stem = strings.TrimRight(name, "0123456789")
	number, err := strconv.Atoi(name[len(stem):])
	if err != nil {
		return name, -1
	}
	return stem, number
}

func renderTensors(p *page, tensors []tiered.TensorInfo) {
	rows := [][]string{{"TENSOR", "DTYPE", "SHAPE", "SIZE"}}
	for _, t := range tensors {
		rows = append(rows, []string{t.Name, t.DType, fmt.Sprint(t.Shape), size.Format(t.Bytes)})
	}
	p.table("lllr", rows)
}

func renderMetadata(p *page, metadata map[string]string) {
	if len(metadata) == 0 {
		p.linef("")
		p.linef("No metadata.")
		return
	}
	rows := [][]string{{"KEY", "VALUE"}}
	for _, key := range slices.Sorted(maps.Keys(metadata)) {
		rows = append(rows, []string{key, metadata[key]})
	}
	p.table("ll", rows)
}
