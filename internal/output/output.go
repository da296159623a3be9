// Package output guards every path that a user names for writing. An output replaces an
// earlier one of its kind and nothing else, since a slip of the hand could name the checkpoint.
// A file is judged by what it holds, so no link or other spelling of its path gets round that.
package output

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// ErrForeign is matched by the error for a path that holds something else.
var ErrForeign = errors.New("exists and is not")

// Kind is a kind of output.
type Kind struct {
	Name string // with its article, as in "a trace"
	// Starts reports whether a file starts as this kind does. Without it, only an empty file is replaced.
	Starts func(io.Reader) bool
}

// Check returns an error if writing to path would destroy something of another kind.
// Pipes and terminals hold nothing, so they pass.
func (k Kind) Check(path string) error {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case info.Mode()&(fs.ModeNamedPipe|fs.ModeCharDevice) != 0:
		return nil
	case info.Mode().IsRegular() && (info.Size() == 0 || k.isAt(path)):
		return nil
	}
	return k.Foreign(path)
}

// Foreign returns the error for a path that holds something else.
func (k Kind) Foreign(path string) error {
	return fmt.Errorf("%s %w %s, so it was left as it is; name another file", path, ErrForeign, k.Name)
}

func (k Kind) isAt(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	return k.Starts != nil && k.Starts(file)
}

// Create is [os.Create] for a path that passes Check.
func (k Kind) Create(path string) (*os.File, error) {
	if err := k.Check(path); err != nil {
		return nil, err
	}
	return os.Create(path)
}

// WriteFile is [os.WriteFile] for a path that passes Check.
func (k Kind) WriteFile(path string, data []byte) error {
	if err := k.Check(path); err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o666)
}

// Folder makes a folder, or accepts an empty one. It returns the path to write under,
// which is cleaned: [filepath.Join] would lead elsewhere from one with ".." in it.
func Folder(path string) (string, error) {
	path = filepath.Clean(path)
	if err := os.MkdirAll(path, 0o755); err != nil {
		return "", err
	}
	entries, err := os.ReadDir(path)
	if err == nil && len(entries) > 0 {
		err = fmt.Errorf("%s is not empty; name a new folder", path)
	}
	return path, err
}
