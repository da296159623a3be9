package server

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/errs"
)

// remoteTrace is a trace that a client asked for. It lasts no longer than the connection.
type remoteTrace struct {
	mu   sync.Mutex
	file *os.File
	stop func() error
}

func (s *Server) startTrace(_ context.Context, c *control.Session, m *control.Message) (any, error) {
	files := m.TakeFiles()
	err := fmt.Errorf("%w: a trace needs one descriptor, and %d came", errs.ErrArgument, len(files))
	if len(files) == 1 {
		err = sessionOf(c).trace.begin(s.devicesOf(c)[0], files[0])
	}
	if err != nil {
		control.CloseAll(files)
	}
	return nil, err
}

func stopTrace(_ context.Context, c *control.Session, _ *control.Message) (any, error) {
	return nil, sessionOf(c).trace.end()
}

func (t *remoteTrace) begin(device backend.Backend, file *os.File) error {
	// A pipe that nobody reads would keep the store from closing.
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return fmt.Errorf("%w: a trace goes to a regular file", errs.ErrArgument)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	stop, err := device.Record(file)
	if err == nil {
		t.file, t.stop = file, stop
	}
	return err
}

func (t *remoteTrace) end() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.file == nil {
		return nil
	}
	err := errors.Join(t.stop(), t.file.Close())
	t.file, t.stop = nil, nil
	return err
}
