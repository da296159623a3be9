package control

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	prefixSize = 4
	readSize   = 16 << 10
)

// frame is a call, its cancellation, its answer or a notice. An error with no id ends the connection.
type frame struct {
	ID     uint64          `json:"id,omitempty"`
	Call   string          `json:"call,omitempty"`
	Notice string          `json:"notice,omitempty"`
	Cancel bool            `json:"cancel,omitempty"`
	Files  int             `json:"files,omitempty"`
	Error  *Error          `json:"error,omitempty"`
	Body   json.RawMessage `json:"body,omitempty"`

	files []*os.File
}

// Message is the content of a call, an answer or a notice.
type Message struct {
	body  json.RawMessage
	files []*os.File
}

func (f *frame) message() *Message { return &Message{body: f.Body, files: f.files} }

// Decode reads the body into v. An absent body leaves v alone.
func (m *Message) Decode(v any) error {
	if len(m.body) == 0 || v == nil {
		return nil
	}
	if err := json.Unmarshal(m.body, v); err != nil {
		return fmt.Errorf("%w: %w", ErrMalformed, err)
	}
	return nil
}

// TakeFiles returns the attached files, which the caller must then close.
func (m *Message) TakeFiles() []*os.File {
	files := m.files
	m.files = nil
	return files
}

func (m *Message) discard() { closeAll(m.TakeFiles()) }

func closeAll(files []*os.File) {
	for _, f := range files {
		f.Close()
	}
}

func marshal(body any) (json.RawMessage, error) {
	if body == nil {
		return nil, nil
	}
	return json.Marshal(body)
}

// encode returns f, with the given body, as it goes on the wire.
func (f frame) encode(body any, limit int) ([]byte, error) {
	if f.Files = len(f.files); f.Files > MaxFiles {
		return nil, fmt.Errorf("%w: %d descriptors, where a frame carries %d", ErrLimit, f.Files, MaxFiles)
	}
	buf := bytes.NewBuffer(make([]byte, prefixSize, 256))
	err := json.NewEncoder(buf).Encode(struct {
		frame
		Body any `json:"body,omitempty"`
	}{f, body})
	if err != nil {
		return nil, err
	}
	size := buf.Len() - prefixSize
	if size > limit {
		return nil, tooLong(uint64(size), limit)
	}
	binary.BigEndian.PutUint32(buf.Bytes(), uint32(size))
	return buf.Bytes(), nil
}

func tooLong(size uint64, limit int) error {
	return fmt.Errorf("%w: a frame of %d bytes, where the most is %d", ErrLimit, size, limit)
}

// source is what a reader needs of a socket.
type source interface {
	receive(p []byte) (n int, files []*os.File, err error)
	SetReadDeadline(time.Time) error
}

// reader cuts a stream into frames. Its memory follows the bytes that came, not those promised.
type reader struct {
	src   source
	limit int
	stall time.Duration

	buf   []byte
	start int        // of what is unread
	files []*os.File // they arrive no later than the first byte of their frame
	timed bool
}

// next returns io.EOF if the stream ends between frames. After any error the stream is out of step.
func (r *reader) next() (*frame, error) {
	if err := r.fill(prefixSize); err != nil {
		return nil, err
	}
	size := uint64(binary.BigEndian.Uint32(r.buf[r.start:]))
	if size > uint64(r.limit) {
		return nil, tooLong(size, r.limit)
	}
	length := prefixSize + int(size)
	if err := r.fill(length); err != nil {
		return nil, err
	}
	f := new(frame)
	if err := json.Unmarshal(r.buf[r.start+prefixSize:r.start+length], f); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrMalformed, err)
	}
	if f.Files < 0 || f.Files > min(len(r.files), MaxFiles) {
		return nil, fmt.Errorf("%w: the frame names %d descriptors, and %d came", ErrMalformed, f.Files, len(r.files))
	}
	f.files, r.files = r.files[:f.Files:f.Files], r.files[f.Files:]
	if r.start += length; r.start == len(r.buf) {
		r.reset()
	}
	if r.timed {
		r.timed = false
		_ = r.src.SetReadDeadline(time.Time{}) // on a closed socket, the next read fails too
	}
	return f, nil
}

// hurry starts the clock on the next frame.
func (r *reader) hurry() {
	if !r.timed {
		r.timed = true
		_ = r.src.SetReadDeadline(time.Now().Add(r.stall)) // as above
	}
}

// reset closes the files that no frame named, and lets go of a large buffer.
func (r *reader) reset() {
	closeAll(r.files)
	if r.buf, r.start, r.files = r.buf[:0], 0, nil; cap(r.buf) > 4*readSize {
		r.buf = nil
	}
}

func (r *reader) fill(n int) error {
	for len(r.buf)-r.start < n {
		if r.start > 0 {
			r.buf, r.start = r.buf[:copy(r.buf, r.buf[r.start:])], 0
		}
		if len(r.buf) > 0 {
			r.hurry()
		}
		r.buf = slices.Grow(r.buf, readSize)
		got, files, err := r.src.receive(r.buf[len(r.buf):cap(r.buf)])
		r.buf, r.files = r.buf[:len(r.buf)+got], append(r.files, files...)
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return fmt.Errorf("%w: no whole frame came within %v", ErrLimit, r.stall)
		case errors.Is(err, io.EOF) && len(r.buf) > 0:
			return fmt.Errorf("%w: the stream ends within a frame", ErrMalformed)
		case errors.Is(err, io.EOF), errors.Is(err, unix.ECONNRESET):
			return io.EOF
		case err != nil:
			return err
		case len(r.files) > 2*MaxFiles: // this frame's, and the next one's
			return fmt.Errorf("%w: more descriptors came than frames name", ErrLimit)
		}
	}
	return nil
}
