package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
	"sync"

	"golang.org/x/term"

	"github.com/tierstore/tierstore/internal/text"
)

// console is where a command writes: one report to standard output, and all
// else to standard error. It escapes what a terminal would act on, so commands
// can hand it names straight from a file.
type console struct {
	json     bool
	jsonLog  bool // warnings and logs are JSON records
	stdout   io.Writer
	stderr   io.Writer // safe for concurrent use
	terminal bool      // stderr is one
}

// report is a command's result. It marshals to what --json prints, and renders itself for people.
type report interface {
	render(p *page)
}

func newConsole(stdout, stderr io.Writer) *console {
	f, ok := stderr.(*os.File)
	return &console{stdout: stdout, stderr: &lockedWriter{w: stderr}, terminal: ok && term.IsTerminal(int(f.Fd()))}
}

func (c *console) print(r report) error {
	if c.json {
		return writeJSON(c.stdout, r)
	}
	var p page
	r.render(&p)
	_, err := p.buf.WriteTo(c.stdout)
	return err
}

// notef writes a message, of one line or more, to standard error.
func (c *console) notef(format string, args ...any) {
	lines := strings.Split(fmt.Sprintf(format, args...), "\n")
	for i, line := range lines {
		lines[i] = text.Safe(strings.ReplaceAll(line, "\t", "  "))
	}
	fmt.Fprintf(c.messages(), "tierctl: %s\n", strings.Join(lines, "\n"))
}

func (c *console) warn(warnings ...string) {
	for _, w := range warnings {
		if c.jsonLog {
			c.logger().Warn(text.Safe(w))
		} else {
			c.notef("warning: %s", text.Safe(w))
		}
	}
}

func (c *console) logger() *slog.Logger {
	if c.jsonLog {
		return slog.New(slog.NewJSONHandler(c.messages(), nil))
	}
	return slog.New(slog.NewTextHandler(c.messages(), nil))
}

// messages is standard error for whole lines, which a progress bar must make way for.
func (c *console) messages() io.Writer {
	if c.terminal {
		return lineEraser{c.stderr}
	}
	return c.stderr
}

// writeJSON also escapes DEL, the C1 and the bidirectional controls, which encoding/json lets through.
func writeJSON(w io.Writer, v any) error {
	plain, err := json.MarshalIndent(v, "", "  ")
	if err != nil {
		return err
	}
	var out bytes.Buffer
	out.Grow(len(plain) + 1)
	for _, r := range string(plain) {
		if r > '~' && text.Safe(string(r)) != string(r) {
			fmt.Fprintf(&out, `\u%04x`, r)
		} else {
			out.WriteRune(r)
		}
	}
	out.WriteByte('\n')
	_, err = out.WriteTo(w)
	return err
}

type lockedWriter struct {
	mu sync.Mutex
	w  io.Writer
}

func (l *lockedWriter) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.w.Write(p)
}

// lineEraser clears the terminal's current line before each write.
type lineEraser struct{ w io.Writer }

func (e lineEraser) Write(p []byte) (int, error) {
	if _, err := fmt.Fprintf(e.w, "\r\x1b[K%s", p); err != nil {
		return 0, err
	}
	return len(p), nil
}
