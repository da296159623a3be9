package main

import (
	"time"

	"github.com/schollz/progressbar/v3"
)

// progress is a bar that counts bytes. It is safe for concurrent use, and its zero value shows nothing.
type progress struct{ bar *progressbar.ProgressBar }

// progress starts a bar, if standard error is a terminal. End it before printing the report.
func (c *console) progress(label string, total int64) progress {
	if !c.terminal || total <= 0 {
		return progress{}
	}
	return progress{progressbar.NewOptions64(total,
		progressbar.OptionSetWriter(c.stderr),
		progressbar.OptionSetDescription(label),
		progressbar.OptionSetWidth(20),
		progressbar.OptionShowBytes(true),
		progressbar.OptionUseIECUnits(true),
		progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionClearOnFinish(),
	)}
}

// add and end drop errors: a bar that cannot be drawn is no reason to stop the work.
func (p progress) add(bytes int64) {
	if p.bar != nil {
		_ = p.bar.Add64(bytes)
	}
}

func (p progress) end() {
	if p.bar != nil {
		_ = p.bar.Clear()
	}
}
