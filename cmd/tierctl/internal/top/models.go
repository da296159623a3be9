package top

import (
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

// A strip folds to no fewer rows than this. Beyond that, the models scroll.
const fewestRows = 3

// strip is a model's dense groups, or its experts, in the model's order.
type strip struct {
	label string
	cells []cell
}

func stripsOf(m tiered.ModelStatus, top stats.Tier) []strip {
	strips := []strip{{label: " dense"}, {label: " experts"}}
	for _, g := range m.Groups {
		s := &strips[0]
		if g.Expert {
			s = &strips[1]
		}
		s.cells = append(s.cells, cellOf(g, top))
	}
	return slices.DeleteFunc(strips, func(s strip) bool { return len(s.cells) == 0 })
}

// models returns every model's heading and map, folded as little as lets them fit in height rows.
func (v *view) models(height int) []line {
	models := v.placed()
	if len(models) == 0 {
		return []line{{{"No model is loaded. 'tierctl load PATH' adds one.", plain}}}
	}
	const note = len(" x1000") // room for how far a strip is folded
	columns := max(v.width-indent-note, 1)
	strips := make([][]strip, len(models))
	headings := len(models)
	for i, m := range models {
		strips[i] = stripsOf(m, v.topTier())
		headings += len(m.Holdings)
	}
	limit := rowLimit(slices.Concat(strips...), columns, height-headings)

	var rows []line
	for i, m := range models {
		rows = append(rows, v.heading(m))
		for _, h := range m.Holdings {
			rows = append(rows, v.holding(h))
		}
		for _, s := range strips[i] {
			rows = append(rows, v.strip(s, columns, limit)...)
		}
	}
	return rows
}

// rowLimit returns the most rows that a strip may take, for all of them to fit in height.
func rowLimit(strips []strip, columns, height int) int {
	for limit := fewestRows; limit < height; limit++ {
		rows := 0
		for _, s := range strips {
			rows += min(ceilDiv(len(s.cells), columns), limit+1)
		}
		if rows > height {
			return limit
		}
	}
	return max(height, fewestRows)
}

func (v *view) heading(m tiered.ModelStatus) line {
	var figures line
	figures.add(plain, "  "+size.Format(m.Bytes))
	share := func(tier stats.Tier, bytes int64) {
		figures.add(tierStyles[tier], "  "+tierNames[tier])
		figures.addf(plain, " %.0f%%", 100*ratio(float64(bytes), float64(m.Bytes)))
	}
	if !v.onHost() {
		share(stats.VRAM, m.VRAMBytes)
	}
	share(stats.RAM, m.RAMBytes)
	if m.Asleep {
		figures.add(warning, "  asleep")
	}
	if notes := notesOn(m); len(notes) > 0 {
		figures.add(plain, "  "+strings.Join(notes, ", "))
	}
	return append(line{{v.quote(m.Name, max(v.width-figures.width(), v.width/4)), strong}}, figures...)
}

// holding describes a schedule or an expert table.
func (v *view) holding(h tiered.HoldingStatus) (l line) {
	l.add(plain, " "+v.quote(h.Kind, v.width/4))
	switch {
	case h.Asleep:
		l.add(warning, "  asleep")
	case h.Yields:
		l.add(plain, "  yields")
	}
	figure := func(name string, bytes int64) {
		if bytes > 0 {
			l.add(plain, "  "+name+" "+size.Format(bytes))
		}
	}
	if !h.Asleep {
		figure(tierNames[v.topTier()], h.VRAMBytes)
		figure("packed", h.PackedBytes)
	}
	figure("RAM", h.RAMBytes)
	figure("link", h.LinkBytes)
	return l
}

func notesOn(m tiered.ModelStatus) (notes []string) {
	var leased, pinned int64
	for _, g := range m.Groups {
		if len(g.Holders) > 0 {
			leased++
		}
		if g.Pinned {
			pinned++
		}
	}
	if leased > 0 {
		notes = append(notes, humanize.Comma(leased)+" leased")
	}
	if pinned > 0 {
		notes = append(notes, humanize.Comma(pinned)+" pinned")
	}
	if m.Priority != 0 {
		notes = append(notes, fmt.Sprintf("priority %d", m.Priority))
	}
	return notes
}

func (v *view) strip(s strip, columns, limit int) (rows []line) {
	each := ceilDiv(len(s.cells), columns*limit)
	label := s.label
	for cells := range slices.Chunk(fold(s.cells, each), columns) {
		l := labelled(plain, label)
		for _, c := range cells {
			l = append(l, v.glyph(c))
		}
		if len(rows) == 0 && each > 1 {
			l.tab(indent + columns + 1)
			l.addf(plain, "x%d", each)
		}
		rows, label = append(rows, l), ""
	}
	return rows
}

func (a alphabet) glyph(c cell) span {
	style := tierStyles[c.tier]
	switch {
	case c.leased:
		return span{"L", style.Bold(true).Reverse(true)}
	case c.pinned:
		return span{"P", style.Bold(true)}
	case c.partly:
		return span{a.partly, style}
	}
	return span{a.tiers[c.tier], style}
}

func (v *view) legend() (l line) {
	explain := func(c cell, meaning string) { l = append(l, v.glyph(c), span{" " + meaning + "  ", plain}) }
	top := v.topTier()
	explain(cell{kind: kind{tier: top}}, tierNames[top])
	explain(cell{kind: kind{tier: top + 1, partly: true}}, "partly")
	for tier := top + 1; tier <= stats.NVMe; tier++ {
		explain(cell{kind: kind{tier: tier}}, tierNames[tier])
	}
	explain(cell{kind: kind{tier: top}, leased: true}, "leased")
	explain(cell{kind: kind{tier: top, pinned: true}}, "pinned")
	return l
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }
