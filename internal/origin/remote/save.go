package remote

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path"
	"strings"

	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/nvme"
)

// Save copies the wanted files into dir, which no name or link can lead out of.
// Names are relative to the folder that the URL names, or that holds its file.
func (m *Model) Save(ctx context.Context, dir string, wanted func(name string) bool) error {
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	folder := strings.TrimPrefix(m.named+"/", "/")
	if _, isFile := m.objects[m.named]; isFile {
		folder, _ = path.Split(m.named)
	}
	for _, o := range m.objects {
		if name, inside := strings.CutPrefix(o.Name, folder); inside && wanted(name) {
			if err := m.save(ctx, root, name, o); err != nil {
				return err
			}
		}
	}
	return nil
}

// save leaves no part of a file behind, and replaces an earlier one only with a whole one.
func (m *Model) save(ctx context.Context, root *os.Root, name string, o origin.Object) error {
	if err := root.MkdirAll(path.Dir(name), 0o777); err != nil {
		return err
	}
	partial := path.Join(path.Dir(name), "."+rand.Text()+".partial")
	out, err := root.Create(partial)
	if err != nil {
		return err
	}
	f := m.newFile(o)
	stop := context.AfterFunc(ctx, func() { f.cancel(context.Cause(ctx)) })
	defer stop()
	if err = errors.Join(f.copyTo(ctx, out), out.Sync(), out.Close(), f.Close()); err == nil {
		err = root.Rename(partial, name)
	}
	if err != nil {
		return errors.Join(err, root.Remove(partial))
	}
	return nil
}

func (f *File) copyTo(ctx context.Context, w io.Writer) error {
	buf := make([]byte, min(pieceSize, f.Size()))
	for off := int64(0); off < f.Size(); off += pieceSize {
		dst := buf[:min(pieceSize, f.Size()-off)]
		if err := context.Cause(ctx); err != nil {
			return err
		}
		if err := f.Read(nvme.Span{Dst: dst, Off: off}); err != nil {
			return err
		}
		if _, err := w.Write(dst); err != nil {
			return err
		}
	}
	return nil
}
