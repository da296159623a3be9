package remote

import (
	"bytes"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"
	"pgregory.net/rapid"

	"github.com/tierstore/tierstore/nvme"
)

func TestOpenReadsOnlyHeadersAndEachByteComesOnce(t *testing.T) {
	r := newRig(t, 3, 8*mib)
	models := []*Model{r.open(), r.open(), r.open()} // they share only the folder, as processes do
	if got := r.Served.Load(); got != firstPiece {
		t.Errorf("opening fetched %d bytes, want %d", got, firstPiece)
	}
	var pulled atomic.Int64
	var all errgroup.Group
	all.Go(func() error { return models[0].Pull(t.Context(), func(n int64) { pulled.Add(n) }) })
	all.Go(func() error { return readAll(t, models[1].Files[0], r.data) })
	all.Go(func() error { return readAll(t, models[2].Files[0], r.data) })
	must(t, all.Wait())
	size, s := int64(len(r.data)), r.opts.Counters.Snapshot()
	if r.Served.Load() != size || pulled.Load() != size || int64(s.OriginBytes) != size || s.OriginTime <= 0 || s.OriginErrors > 0 {
		t.Errorf("served %d and reported %d of %d bytes, with %v", r.Served.Load(), pulled.Load(), size, s)
	}
}

func TestSpansOfAnyShape(t *testing.T) {
	r := newRig(t, 1, 9*mib)
	cached := r.open().Files[0]
	r.opts.Cache.Dir = filepath.Join(os.DevNull, "cache")
	straight := r.open().Files[0]
	rapid.Check(t, func(t *rapid.T) {
		run := rapid.Int64Range(1, 300_000).Draw(t, "run")
		stride := run + rapid.Int64Range(0, 100_000).Draw(t, "gap")
		rows := rapid.Int64Range(1, 6).Draw(t, "rows")
		edge := pieceStart(rapid.IntRange(0, cached.pieces-1).Draw(t, "piece"))
		off := min(max(edge-rapid.Int64Range(0, rows*stride).Draw(t, "before"), 0), cached.Size()-rows*stride)
		var want []byte
		for row := range rows {
			want = append(want, r.data[off+row*stride:][:run]...)
		}
		for _, f := range []*File{cached, straight} {
			got, head := make([]byte, len(want)), make([]byte, 9)
			err := f.Read(nvme.Span{Dst: got, Off: off, Run: run, Stride: stride}, nvme.Span{Dst: head})
			if err != nil || !bytes.Equal(got, want) || !bytes.Equal(head, r.data[:9]) {
				t.Fatalf("wrong bytes, or %v", err)
			}
		}
	})
	if err := cached.Read(nvme.Span{Dst: make([]byte, 2), Off: cached.Size() - 1}); err == nil {
		t.Error("read past the end")
	}
}

func TestOnlySequentialReadsFetchAhead(t *testing.T) {
	r := newRig(t, 6, 8*mib)
	f := r.open().Files[0]
	for i, step := range []struct{ piece, fetched int64 }{{1, 1}, {2, 3}, {5, 4}} {
		must(t, f.Read(nvme.Span{Dst: make([]byte, 1), Off: step.piece * pieceSize}))
		f.work.Wait()
		if got := r.Served.Load() / pieceSize; got != step.fetched {
			t.Errorf("after read %d, %d pieces were fetched; want %d", i, got, step.fetched)
		}
	}
}

func TestModelLargerThanTheFolder(t *testing.T) {
	// One folder has no room for a whole piece of the model, and the other for one at a time.
	for limit, layerBytes := range map[int64]int64{mib: mib, 12 * mib: 8 * mib} {
		t.Run(fmt.Sprint(limit), func(t *testing.T) {
			r := newRig(t, 3, layerBytes)
			r.opts.Cache.Limit = limit
			f := r.open().Files[0]
			for range 2 {
				must(t, readAll(t, f, r.data))
				if used := r.folder().Bytes; used > limit {
					t.Errorf("the folder holds %d bytes", used)
				}
			}
			wantError(t, r.pull(), nvme.ErrCacheFull, "raise the cache-size")
		})
	}
}

func TestUnwritableFolderIsReportedOnce(t *testing.T) {
	r := newRig(t, 2, mib)
	var log bytes.Buffer
	r.opts.Cache.Dir, r.opts.Logger = filepath.Join(os.DevNull, "cache"), slog.New(slog.NewTextHandler(&log, nil))
	must(t, r.read())
	if strings.Count(log.String(), "make it writable") != 1 {
		t.Errorf("logged %q", &log)
	}
	if err := r.pull(); err == nil || !strings.Contains(err.Error(), "choose another folder") {
		t.Errorf("pull gave %v", err)
	}
}

func TestDamagedPiecesComeAgain(t *testing.T) {
	r := newRig(t, 3, mib)
	must(t, r.pull())
	f := r.open().Files[0]
	for _, read := range []func() error{r.read, r.pull, func() error { return readAll(t, f, r.data) }} {
		for i, path := range r.pieces() {
			data, err := os.ReadFile(path)
			must(t, err)
			if data[len(data)/2] ^= 1; i%2 == 0 {
				data = data[:len(data)/2]
			}
			must(t, os.WriteFile(path, data, 0o644))
		}
		before := r.Served.Load()
		must(t, read())
		if got := r.Served.Load() - before; got != f.Size() {
			t.Errorf("fetched %d of %d bytes again", got, f.Size())
		}
	}
}

func TestWrongHashDropsThePieces(t *testing.T) {
	r := newRig(t, 3, mib)
	for _, use := range []func() error{r.pull, r.read} {
		r.data[2*mib] ^= 1
		wantError(t, use(), ErrOrigin, "SHA-256")
		if left := r.pieces(); len(left) > 0 {
			t.Errorf("%d pieces are left", len(left))
		}
		r.data[2*mib] ^= 1
	}
	must(t, r.read())
	before := r.opts.Counters.Snapshot()
	must(t, r.pull())
	if s := r.opts.Counters.Snapshot().Sub(before); s.NVMeBytes >= mib || s.OriginBytes > 0 {
		t.Errorf("a file that had passed was checked again: %v", s)
	}
}

func TestRefetchedPieceMustBeTheSame(t *testing.T) {
	r := newRig(t, 3, mib)
	f := r.open().Files[0]
	must(t, readAll(t, f, r.data))
	for _, path := range r.pieces() {
		must(t, os.Remove(path))
	}
	r.data[2*mib] ^= 1
	wantError(t, readAll(t, f, nil), nvme.ErrChanged, "differ")
}
