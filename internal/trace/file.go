package trace

import (
	"errors"
	"fmt"
	"io"
	"os"
)

// ErrForeign is returned by [Create] for a file that holds something else.
var ErrForeign = errors.New("exists and is not a trace")

// Create overwrites an earlier trace and nothing else: a slip of the hand could name the checkpoint.
func Create(path string) (*os.File, error) {
	if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() && info.Size() > 0 && !IsAt(path) {
		return nil, fmt.Errorf("%s %w; remove it, or name another file", path, ErrForeign)
	}
	return os.Create(path)
}

// IsAt reports whether the file at path starts as a trace does.
func IsAt(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	_, err = NewReader(file).Read()
	return err == nil || errors.Is(err, io.EOF)
}
