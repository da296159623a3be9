package top

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"github.com/clipperhouse/displaywidth"
	"github.com/gdamore/tcell/v3"
	"github.com/gdamore/tcell/v3/color"

	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/stats"
)

// Only the first eight colours are used: every colour terminal has them, tuned to its background.
var (
	plain   = tcell.StyleDefault
	strong  = plain.Bold(true)
	faint   = plain.Dim(true)
	good    = plain.Foreground(color.Green)
	warning = strong.Foreground(color.Olive)
	alarm   = strong.Foreground(color.Maroon).Reverse(true)

	tierStyles = [...]tcell.Style{
		stats.VRAM: plain.Foreground(color.Green),
		stats.RAM:  plain.Foreground(color.Teal),
		stats.NVMe: plain.Foreground(color.Purple),
	}
	tierNames = [...]string{stats.VRAM: "VRAM", stats.RAM: "RAM", stats.NVMe: "disk"}
)

// alphabet is what a frame is drawn with.
type alphabet struct {
	ascii       bool
	tiers       [len(tierNames)]string
	partly      string // in the top tier
	full, empty string // of a bar
	more        string // ends text that was cut
}

var (
	utf8Alphabet  = alphabet{tiers: [...]string{"●", "○", "·"}, partly: "◐", full: "■", empty: "·", more: "…"}
	asciiAlphabet = alphabet{ascii: true, tiers: [...]string{"#", "o", "."}, partly: "+", full: "|", empty: ".", more: "~"}
)

// quote returns text from outside as the terminal can show it, within width columns.
func (a alphabet) quote(s string, width int) string {
	var b strings.Builder
	for _, r := range text.Safe(s) {
		if a.ascii && r > unicode.MaxASCII {
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		} else {
			b.WriteRune(r)
		}
	}
	return displaywidth.TruncateString(b.String(), max(width, 1), a.more)
}

type span struct {
	text  string
	style tcell.Style
}

// line is one row of a frame.
type line []span

func (l *line) add(style tcell.Style, text string) { *l = append(*l, span{text, style}) }

func (l *line) addf(style tcell.Style, format string, args ...any) {
	l.add(style, fmt.Sprintf(format, args...))
}

// tab pads the line to a column, with one space at least.
func (l *line) tab(column int) { l.add(plain, strings.Repeat(" ", max(column-l.width(), 1))) }

// alignRight ends a line of the given width with text, if there is room.
func (l *line) alignRight(style tcell.Style, text string, width int) {
	if column := width - displaywidth.String(text); column > l.width() {
		l.tab(column)
		l.add(style, text)
	}
}

func (l line) width() (columns int) {
	for _, s := range l {
		columns += displaywidth.String(s.text)
	}
	return columns
}

// clip cuts the line to a width, and ends it with more if anything was lost.
func (l line) clip(width int, more string) line {
	if l.width() <= width {
		return l
	}
	var clipped line
	room := width - displaywidth.String(more)
	for _, s := range l {
		if displaywidth.String(s.text) > room {
			if room >= 0 {
				clipped.add(s.style, displaywidth.TruncateString(s.text, room, "")+more)
			}
			break
		}
		clipped = append(clipped, s)
		room -= displaywidth.String(s.text)
	}
	return clipped
}

func (l line) String() string {
	var b strings.Builder
	for _, s := range l {
		b.WriteString(s.text)
	}
	return strings.TrimRight(b.String(), " ")
}

// indent is the column at which what follows a label starts.
const indent = 9

func labelled(style tcell.Style, label string) line {
	l := line{{label, style}}
	l.tab(indent)
	return l
}
