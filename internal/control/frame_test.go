package control

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"reflect"
	"testing"
	"time"
)

// trickle gives out its bytes a few at a time.
type trickle struct {
	data []byte
	step int
}

func (t *trickle) SetReadDeadline(time.Time) error { return nil }

func (t *trickle) receive(p []byte) (int, []*os.File, error) {
	if len(t.data) == 0 {
		return 0, nil, io.EOF
	}
	n := copy(p, t.data[:min(t.step, len(t.data))])
	t.data = t.data[n:]
	return n, nil, nil
}

func framed(payload string) []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(payload))), payload...)
}

func readAll(data []byte, step int) (frames []*frame, err error) {
	r := reader{src: &trickle{data, step}, limit: 1 << 16}
	for {
		f, err := r.next()
		if err != nil {
			return frames, err
		}
		frames = append(frames, f)
	}
}

func FuzzReader(f *testing.F) {
	call := framed(`{"id":1,"call":"a","body":{"b":[1]}}`)
	for _, seed := range [][]byte{
		nil, call, bytes.Repeat(call, 3), call[:9], framed(""), framed("null"), framed(`{"files":1}`), framed(`{"files":-1}`),
		framed(`{"error":{"code":"x","detail":7}}`), []byte("GET / HTTP/1.1\r\n"),
	} {
		f.Add(seed, uint8(2))
	}
	f.Fuzz(func(t *testing.T, data []byte, step uint8) {
		whole, wholeErr := readAll(data, len(data))
		pieces, piecesErr := readAll(data, int(step)+1)
		if !reflect.DeepEqual(whole, pieces) || wholeErr.Error() != piecesErr.Error() {
			t.Fatalf("at once: %v, %v; in pieces: %v, %v", whole, wholeErr, pieces, piecesErr)
		}
		if !errors.Is(wholeErr, io.EOF) && !errors.Is(wholeErr, ErrMalformed) && !errors.Is(wholeErr, ErrLimit) {
			t.Fatalf("an error of no known kind: %v", wholeErr)
		}
	})
}

func TestAPromisedLengthTakesNoMemory(t *testing.T) {
	r := reader{src: &trickle{[]byte{0, 255, 0, 0, '{'}, 5}, limit: 1 << 24}
	_, err := r.next()
	wantError(t, err, ErrMalformed, "ends within a frame")
	if cap(r.buf) > 4*readSize {
		t.Errorf("5 bytes took a buffer of %d", cap(r.buf))
	}
}
