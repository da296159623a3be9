package trace

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/tierstore/tierstore/internal/text"
)

// Reader reads a trace as a stream.
type Reader struct {
	src      *bufio.Reader
	line     int
	buf      []byte
	warnings []string
}

// NewReader returns a reader of the trace in src.
func NewReader(src io.Reader) *Reader {
	return &Reader{src: bufio.NewReaderSize(text.NewReader(src), 64<<10)}
}

// Warnings returns the signs so far that the trace ends before the run did.
func (r *Reader) Warnings() []string { return r.warnings }

// Read returns the next record, or [io.EOF]. A fault in the trace is an [*Error].
func (r *Reader) Read() (Record, error) {
	for {
		line, ended, err := r.readLine()
		if err != nil {
			return Record{}, err
		}
		if len(line) == 0 {
			continue
		}
		rec, err := parse(line)
		switch {
		case err != nil && !ended && cutShort(line):
			r.warn("is cut short, as when the recorder is killed, and was left out")
		case err != nil:
			return Record{}, &Error{r.line, err}
		case rec.Kind == stopped:
			r.warn("says that recording stopped before the run did")
		case rec.Kind != version:
			rec.Line = r.line
			return rec, nil
		}
	}
}

func (r *Reader) warn(what string) {
	// One is enough, and a trace full of them must not fill memory.
	if len(r.warnings) == 0 {
		r.warnings = append(r.warnings, fmt.Sprintf("line %d %s", r.line, what))
	}
}

// readLine returns the next line, trimmed, and whether a newline ended it.
func (r *Reader) readLine() (line []byte, ended bool, err error) {
	r.line++
	r.buf = r.buf[:0]
	for err = bufio.ErrBufferFull; errors.Is(err, bufio.ErrBufferFull); {
		line, err = r.src.ReadSlice('\n')
		if len(r.buf)+len(line) > maxLine {
			return nil, false, &Error{r.line, fmt.Errorf("it is longer than the limit of %d MiB; put each record on a line of its own", maxLine>>20)}
		}
		if need := len(r.buf) + len(line); need > cap(r.buf) { // append would grow a long line by quarters
			r.buf = append(make([]byte, 0, min(2*need, maxLine)), r.buf...)
		}
		r.buf = append(r.buf, line...)
		if r.line == 1 {
			if err := refuseCompressed(r.buf); err != nil {
				return nil, false, &Error{r.line, err}
			}
		}
	}
	if err != nil && (!errors.Is(err, io.EOF) || len(r.buf) == 0) {
		return nil, false, err
	}
	// Joining files can leave a byte-order mark on any line.
	return bytes.TrimSpace(bytes.TrimPrefix(r.buf, []byte("\uFEFF"))), err == nil, nil
}

// refuseCompressed gives the command that unpacks a trace which starts with head.
func refuseCompressed(head []byte) error {
	starts := func(magic string) bool { return bytes.HasPrefix(head, []byte(magic)) }
	switch {
	case starts("\x1f\x8b"):
		return errors.New("the trace is compressed; pipe it through gzip -dc")
	case starts("\x28\xb5\x2f\xfd"):
		return errors.New("the trace is compressed; pipe it through zstd -dc")
	}
	return nil
}

// cutShort reports whether line is the beginning of a JSON object.
func cutShort(line []byte) bool {
	err := json.NewDecoder(bytes.NewReader(line)).Decode(new(json.RawMessage))
	return line[0] == '{' && errors.Is(err, io.ErrUnexpectedEOF)
}
