package main

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/tierstore/tierstore/internal/trace"
)

// createTrace overwrites an earlier trace and nothing else: a slip of the hand could name the checkpoint.
func createTrace(path string) (*os.File, error) {
	if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() && info.Size() > 0 && !isTrace(path) {
		return nil, fmt.Errorf("--trace %s exists and is not a trace; remove it, or name another file", path)
	}
	return os.Create(path)
}

func isTrace(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	_, err = trace.NewReader(file).Read()
	return err == nil || errors.Is(err, io.EOF)
}
