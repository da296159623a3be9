package pack

import (
	"context"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/nvme"
)

// batchSize is the most raw bytes that a worker takes at a time.
const batchSize = 1 << 20

// A batch is some of a run's frames. Where they go is known only once all before them are encoded.
type batch struct {
	off, bytes int64 // in the file
	first      int   // of the segment's frames
	start, end chan int64
}

// batches chains the segment's batches, so that each one's end is the next one's start.
func (s *segment) batches() (all []batch) {
	start := make(chan int64, 1)
	start <- 0
	for _, r := range s.runs {
		for at := int64(0); at < r.bytes; at += batchSize {
			b := batch{r.off + at, min(batchSize, r.bytes-at), r.first + int(at/codec.FrameSize), start, make(chan int64, 1)}
			all, start = append(all, b), b.end
		}
	}
	return all
}

// write packs the segment into a new entry.
func (s *segment) write(ctx context.Context, cache *nvme.Cache, file File, opts PackOptions) (*nvme.Entry, error) {
	if err := opts.Pause(ctx); err != nil { // making room is work for the disk too
		return nil, err
	}
	draft, err := cache.Create(ctx, kind, s.key, s.bytes+s.indexSize())
	if err != nil {
		return nil, err
	}
	defer draft.Close()

	w := writer{PackOptions: opts, file: file, dtype: s.dtype, draft: draft, batches: s.batches(), index: make([]byte, s.indexSize())}
	workers, working := errgroup.WithContext(ctx)
	for range min(opts.Workers, len(w.batches)) {
		workers.Go(func() error { return w.work(working) })
	}
	if err := workers.Wait(); err != nil {
		return nil, err
	}
	end := <-w.batches[len(w.batches)-1].end
	if _, err := draft.WriteAt(w.index, end); err != nil {
		return nil, err
	}
	return draft.Commit(ctx, end+s.indexSize())
}

// writer is what the workers on one segment share.
type writer struct {
	PackOptions
	file    File
	dtype   codec.DType
	draft   *nvme.Draft
	index   []byte
	batches []batch
	taken   atomic.Int64
}

func (w *writer) work(ctx context.Context) error {
	raw, frames := make([]byte, batchSize), make([]byte, 0, batchSize)
	for {
		i := w.taken.Add(1) - 1
		if i >= int64(len(w.batches)) {
			return nil
		}
		if err := w.do(ctx, w.batches[i], raw[:w.batches[i].bytes], frames); err != nil {
			return err
		}
	}
}

func (w *writer) do(ctx context.Context, b batch, raw, frames []byte) error {
	if err := w.Pause(ctx); err != nil {
		return err
	}
	if err := context.Cause(ctx); err != nil {
		return err
	}
	if err := w.file.Read(nvme.Span{Dst: raw, Off: b.off}); err != nil {
		return err
	}
	index := w.index[b.first*indexWidth:]
	for frame := range slices.Chunk(raw, codec.FrameSize) {
		before := len(frames)
		frames, _ = codec.Packed.Append(frames, frame, w.dtype)
		le.PutUint16(index, uint16(len(frames)-before))
		index = index[indexWidth:]
	}

	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case start := <-b.start:
		b.end <- start + int64(len(frames))
		if _, err := w.draft.WriteAt(frames, start); err != nil {
			return err
		}
	}
	w.Progress(b.bytes)
	return nil
}
