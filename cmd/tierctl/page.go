package main

import (
	"bytes"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/tierstore/tierstore/internal/text"
)

// page gathers a report for people. All that goes in passes through [text.Safe].
type page struct{ buf bytes.Buffer }

func (p *page) linef(format string, args ...any) {
	p.buf.WriteString(text.Safe(fmt.Sprintf(format, args...)))
	p.buf.WriteByte('\n')
}

// widestColumn keeps one very long name from padding every row.
const widestColumn = 80

// table writes a blank line and the rows. align has a letter for each column: l for left, r for right.
func (p *page) table(align string, rows [][]string) {
	widths := make([]int, len(align))
	for _, row := range rows {
		for i, cell := range row {
			widths[i] = max(widths[i], min(utf8.RuneCountInString(text.Safe(cell)), widestColumn))
		}
	}
	p.buf.WriteByte('\n')
	for _, row := range rows {
		var line strings.Builder
		for i, cell := range row {
			width := widths[i]
			if align[i] == 'l' {
				width = -width
			}
			fmt.Fprintf(&line, "%*s  ", width, text.Safe(cell))
		}
		p.linef("%s", strings.TrimRight(line.String(), " "))
	}
}

// count returns "1 group" or "1,024 groups".
func count(n int, noun string) string {
	return humanize.Comma(int64(n)) + " " + english.PluralWord(n, noun, "")
}

// brief returns d to three or four digits.
func brief(d time.Duration) string {
	unit := time.Nanosecond
	for d/unit >= 1000 && unit < time.Second {
		unit *= 10
	}
	return d.Round(unit).String()
}
