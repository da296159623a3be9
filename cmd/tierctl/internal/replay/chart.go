package replay

import (
	"bytes"
	"fmt"
	"html"
	"math"
	"strconv"
	"strings"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/text"
)

// The picture and the edges of its plot, in pixels.
const (
	width, height                            = 800, 500
	plotLeft, plotRight, plotTop, plotBottom = 80, 770, 100, 440
)

// Chart draws uploads against VRAM.
type Chart struct {
	Title  string
	Note   string
	Points []Point // at least one, by rising budget
	Mark   int64   // a budget to point out, or zero
}

// series differ in dash and width as well as colour, since their lines often coincide.
var series = []struct {
	name, stroke string
	of           func(Policies) (_ Result, drawn bool)
}{
	{"default", `stroke="#0072b2" stroke-width="3.5"`, func(p Policies) (Result, bool) { return p.Default, true }},
	{"LRU", `stroke="#d55e00" stroke-width="2"`, func(p Policies) (Result, bool) { return p.LRU, true }},
	{"LFU", `stroke="#009e73" stroke-width="2.5" stroke-dasharray="8 6"`, func(p Policies) (Result, bool) { return p.LFU, true }},
	{"Belady", `stroke="#222" stroke-width="2" stroke-dasharray="2 4"`, func(p Policies) (Result, bool) { return p.Belady, true }},
	{"device", `stroke="#cc79a7" stroke-width="2.5" stroke-dasharray="12 4 3 4"`, func(p Policies) (Result, bool) { return p.Device.Result, p.Device.Fallback == "" }},
}

// SVG returns the picture.
func (c Chart) SVG() []byte {
	var most int64
	for _, p := range c.Points {
		for _, s := range series {
			r, _ := s.of(p.Policies)
			most = max(most, r.UploadedBytes)
		}
	}
	x := newAxis(c.Points[0].Budget, c.Points[len(c.Points)-1].Budget, plotLeft, plotRight)
	y := newAxis(0, most, plotBottom, plotTop)

	var pic picture
	pic.addf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="13" fill="#222">`, width, height)
	pic.addf(`<rect width="100%%" height="100%%" fill="#fff"/>`)
	pic.text(plotLeft, 28, `font-size="17" font-weight="bold"`, c.Title)
	pic.text(plotLeft, 49, `fill="#555"`, c.Note)
	pic.grid(x, y)
	if c.Mark >= c.Points[0].Budget && c.Mark <= c.Points[len(c.Points)-1].Budget && c.Mark > 0 {
		at := x.pixel(float64(c.Mark))
		pic.line(at, plotTop, at, plotBottom, `stroke="#777" stroke-dasharray="4 3"`)
		pic.text(at, plotTop-6, `text-anchor="middle" font-size="12" fill="#555"`, size.Format(c.Mark))
	}
	for i, s := range series {
		var path []string
		for _, p := range c.Points {
			if r, drawn := s.of(p.Policies); drawn {
				path = append(path, fmt.Sprintf("%.1f,%.1f", x.pixel(float64(p.Budget)), y.pixel(float64(r.UploadedBytes))))
			}
		}
		if path == nil {
			continue
		}
		pic.addf(`<polyline points="%s" fill="none" stroke-linejoin="round" %s/>`, strings.Join(path, " "), s.stroke)
		legend := float64(plotLeft + 120*i)
		pic.line(legend, 70, legend+36, 70, s.stroke)
		pic.text(legend+43, 74, "", s.name)
	}
	pic.addf(`</svg>`)
	return pic.Bytes()
}

type picture struct{ bytes.Buffer }

func (p *picture) addf(format string, args ...any) { fmt.Fprintf(p, format+"\n", args...) }

func (p *picture) line(x1, y1, x2, y2 float64, style string) {
	p.addf(`<line x1="%.1f" y1="%.1f" x2="%.1f" y2="%.1f" %s/>`, x1, y1, x2, y2, style)
}

// notXML holds the only characters that XML forbids and [text.Safe] lets through.
var notXML = strings.NewReplacer("\uFFFE", "\uFFFD", "\uFFFF", "\uFFFD")

func (p *picture) text(x, y float64, style, s string) {
	p.addf(`<text x="%.1f" y="%.1f" %s>%s</text>`, x, y, style, html.EscapeString(notXML.Replace(text.Safe(s))))
}

func (p *picture) grid(x, y axis) {
	const faint = `stroke="#e4e4e4"`
	for at, label := range x.ticks {
		p.line(at, plotTop, at, plotBottom, faint)
		p.text(at, plotBottom+19, `text-anchor="middle"`, label)
	}
	for at, label := range y.ticks {
		p.line(plotLeft, at, plotRight, at, faint)
		p.text(plotLeft-8, at+4, `text-anchor="end"`, label)
	}
	p.line(plotLeft, plotBottom, plotRight, plotBottom, `stroke="#777"`)
	p.text((plotLeft+plotRight)/2, plotBottom+44, `text-anchor="middle"`, "VRAM ("+x.unitName+")")
	p.text(-(plotTop+plotBottom)/2, 24, `text-anchor="middle" transform="rotate(-90)"`, "Uploaded ("+y.unitName+")")
}

// axis maps bytes to pixels. It runs from one round number of a binary unit to another.
type axis struct {
	unit        float64
	unitName    string
	step        float64 // between ticks, in units
	first, last float64 // in steps
	from, to    float64 // in pixels
}

func newAxis(least, most int64, from, to float64) axis {
	a := axis{unit: 1, unitName: "bytes", from: from, to: to}
	for _, name := range []string{"KiB", "MiB", "GiB", "TiB", "PiB"} {
		if float64(most) >= 2048*a.unit {
			a.unit, a.unitName = 1024*a.unit, name
		}
	}
	const mostSteps = 8
	low, high := float64(least)/a.unit, float64(most)/a.unit
	rough := max((high-low)/mostSteps, 1/a.unit, high/1e6)
	power := math.Pow(10, math.Floor(math.Log10(rough)))
	for _, factor := range []float64{10, 5, 2, 1} {
		if factor*power >= rough {
			a.step = factor * power
		}
	}
	a.first = math.Floor(low / a.step)
	a.last = max(math.Ceil(high/a.step), a.first+1)
	return a
}

func (a axis) pixel(bytes float64) float64 {
	return a.from + (a.to-a.from)*(bytes/a.unit/a.step-a.first)/(a.last-a.first)
}

// ticks yields each tick's pixel and label.
func (a axis) ticks(yield func(float64, string) bool) {
	decimals := max(0, int(math.Ceil(-math.Log10(a.step)-1e-9)))
	for i := a.first; i <= a.last; i++ {
		if !yield(a.pixel(i*a.step*a.unit), strconv.FormatFloat(i*a.step, 'f', decimals, 64)) {
			return
		}
	}
}
