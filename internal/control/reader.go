package control

import (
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

const readSize = 16 << 10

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
	CloseAll(r.files)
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
