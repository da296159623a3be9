package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"hash"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/tiered"
)

// A checker's memory is two pieces for each worker, whatever the model's size.
const (
	pieceSize   = 1 << 20
	mostWorkers = 8
)

// original fills dst with the true bytes of a tensor from off on. It must be safe for concurrent use.
type original func(tensor string, off int64, dst []byte) error

// checker reads leased tensors back, compares them with their originals and hashes them.
type checker struct {
	original original
	tensors  []tiered.TensorInfo
	readings map[string]*reading
	buffers  chan []byte // one for each worker
}

// reading is how far a tensor has been checked. A tensor of fused experts comes
// in slices, in order, one to a lease.
type reading struct {
	size, done int64
	hash       hash.Hash // of the bytes done; nil between passes
	sum        string    // of the latest whole pass
}

type digest struct {
	Name   string `json:"name"`
	SHA256 string `json:"sha256"`
}

func newChecker(tensors []tiered.TensorInfo, source original) *checker {
	c := &checker{
		original: source, tensors: tensors,
		readings: make(map[string]*reading, len(tensors)),
		buffers:  make(chan []byte, min(runtime.GOMAXPROCS(0), mostWorkers)),
	}
	for _, t := range tensors {
		c.readings[t.Name] = &reading{size: t.Bytes}
	}
	for range cap(c.buffers) {
		c.buffers <- make([]byte, 2*pieceSize)
	}
	return c
}

// check checks the tensors of one group, in parallel.
func (c *checker) check(ctx context.Context, group weights) error {
	workers, ctx := errgroup.WithContext(ctx)
	for t := range group.Tensors() {
		buf := <-c.buffers
		workers.Go(func() error {
			defer func() { c.buffers <- buf }()
			return c.checkTensor(ctx, group, t, buf)
		})
	}
	return workers.Wait()
}

func (c *checker) checkTensor(ctx context.Context, group weights, t tiered.Tensor, buf []byte) error {
	r := c.readings[t.Name]
	if r.hash == nil {
		r.hash = sha256.New()
	}
	for off := int64(0); off < t.Bytes; off += pieceSize {
		if err := ctx.Err(); err != nil {
			return err
		}
		n := min(pieceSize, t.Bytes-off)
		got, want := buf[:n], buf[n:2*n]
		if err := group.ReadAt(ctx, got, t, off); err != nil {
			return err
		}
		if err := c.original(t.Name, r.done, want); err != nil {
			return err
		}
		if !bytes.Equal(got, want) {
			return mismatchError{t.Name, r.done + firstDifference(got, want)}
		}
		r.hash.Write(got)
		r.done += n
	}
	if r.done == r.size {
		*r = reading{size: r.size, sum: hex.EncodeToString(r.hash.Sum(nil))}
	}
	return nil
}

type mismatchError struct {
	tensor string
	at     int64
}

func (e mismatchError) Error() string {
	return fmt.Sprintf(`tensor "%s" differs from its file at byte %d; unless the file has just changed, `+
		`the hardware or tierstore is at fault: try --reads buffered or another --device to tell which`, text.Safe(e.tensor), e.at)
}

func firstDifference(a, b []byte) (i int64) {
	for a[i] == b[i] {
		i++
	}
	return i
}

// digests returns every tensor's hash, or names one that the leases did not cover exactly.
func (c *checker) digests() ([]digest, error) {
	digests := make([]digest, len(c.tensors))
	for i, t := range c.tensors {
		r := c.readings[t.Name]
		if r.sum == "" || r.hash != nil {
			return nil, fmt.Errorf(`the groups hold %d of the %d bytes of tensor "%s"; please report this as a bug`, r.done, r.size, text.Safe(t.Name))
		}
		digests[i] = digest{t.Name, r.sum}
	}
	return digests, nil
}
