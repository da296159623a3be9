package main

import (
	"errors"
	"io"
	"os"

	"github.com/tierstore/tierstore/internal/trace"
)

// createTrace overwrites an earlier trace and nothing else, since the path could be a checkpoint's by mistake.
func createTrace(path string) (*os.File, error) {
	if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() && info.Size() > 0 {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		if _, err := trace.NewReader(file).Read(); err != nil && !errors.Is(err, io.EOF) {
			return nil, badArgument("%s exists and is not a trace; remove it, or name another file", path)
		}
	}
	return os.Create(path)
}
