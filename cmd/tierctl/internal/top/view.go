package top

import (
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

// view is all that a frame is drawn from.
type view struct {
	alphabet
	width, height int

	status  tiered.Status
	recent  stats.Snapshot   // the figures of the last interval
	devices []stats.Snapshot // those of each of several
	err     error            // why status is out of date

	paused bool
	scroll int // rows of models above the screen
	page   int // rows of models on it
}

func newView(status tiered.Status, ascii bool) *view {
	v := &view{alphabet: utf8Alphabet, width: 80, height: 24, status: status, recent: status.Stats}
	for _, d := range status.Devices {
		v.devices = append(v.devices, d.Stats)
	}
	if ascii {
		v.alphabet = asciiAlphabet
	}
	return v
}

// update takes a status that was asked for at least waited after the one before it came.
func (v *view) update(status tiered.Status, waited time.Duration) {
	recent := func(now, before stats.Snapshot) stats.Snapshot {
		// A window that grew by less than the wait is a new one, after a reset or a restart.
		if v.err == nil && now.Elapsed-before.Elapsed >= waited {
			return now.Sub(before)
		}
		return now
	}
	v.recent, v.devices = recent(status.Stats, v.status.Stats), nil
	for i, d := range status.Devices {
		if len(status.Devices) == len(v.status.Devices) {
			d.Stats = recent(d.Stats, v.status.Devices[i].Stats)
		}
		v.devices = append(v.devices, d.Stats)
	}
	v.status, v.err = status, nil
}

// frame lays out the screen, and brings scroll within what there is to show.
func (v *view) frame() []line {
	rows := v.summary()
	v.page = max(v.height-len(rows)-1, 0)
	models := v.body(v.page)
	v.scroll = max(min(v.scroll, len(models)-v.page), 0)
	end := min(v.scroll+v.page, len(models))
	rows = append(rows, models[v.scroll:end]...)
	for len(rows) < v.height-1 {
		rows = append(rows, nil)
	}

	footer, keys := v.legend(), "p pause  q quit"
	if len(models) > v.page && v.page > 0 {
		keys = fmt.Sprintf("j/k %d-%d of %d  q quit", v.scroll+1, end, len(models))
	}
	footer.alignRight(plain, keys, v.width)
	rows = append(rows, footer)
	return v.clip(rows[:min(len(rows), max(v.height, 0))])
}

func (v *view) clip(rows []line) []line {
	for i, l := range rows {
		rows[i] = l.clip(v.width, v.more)
	}
	return rows
}

// Print writes one frame as plain text, 80 columns wide and with every model.
// Its figures cover the store's whole window. With ascii, it uses no other character.
func Print(w io.Writer, status tiered.Status, ascii bool) error {
	v := newView(status, ascii)
	rows := v.summary()
	rows = append(rows, v.body(v.height-len(rows)-2)...)
	_, err := io.WriteString(w, plainText(v.clip(append(rows, nil, v.legend()))))
	return err
}

func plainText(rows []line) string {
	var b strings.Builder
	for _, l := range rows {
		b.WriteString(l.String() + "\n")
	}
	return b.String()
}
