package control

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
)

const prefixSize = 4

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

func (m *Message) discard() { CloseAll(m.TakeFiles()) }

// CloseAll closes descriptors that came with a message, or were meant to go with one.
func CloseAll(files []*os.File) {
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
