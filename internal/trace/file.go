package trace

import (
	"errors"
	"io"
	"os"

	"github.com/tierstore/tierstore/internal/output"
)

// ErrForeign is returned by [Create] for a file that holds something else.
var ErrForeign = output.ErrForeign

// Output is the kind of file that a trace may replace.
var Output = output.Kind{Name: "a trace", Starts: func(src io.Reader) bool {
	_, err := NewReader(src).Read()
	return err == nil || errors.Is(err, io.EOF)
}}

// Create overwrites an earlier trace and nothing else.
func Create(path string) (*os.File, error) { return Output.Create(path) }
