// What the manual's Go uses without defining it. The test appends the blocks, and runs one a process.
package main

import (
	"context"
	"errors"
	"os"
	"testing"

	"github.com/tierstore/tierstore/internal/cuda/cudatest"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

var (
	blocks = map[string]func(){}

	ctx         = context.Background()
	path        = os.Args[2]
	store       *tiered.Store
	model, base *tiered.Model
	c, consumer *tiered.Consumer
	err         error

	stream       vram.StreamID
	ptr, qkv     vram.Ptr
	part, other  tiered.Part
	buffer, norm []byte
	n            int64
	rank, share  int64 = 1, 32
	adapterName        = "adapter"
	t            *testing.T

	_, _ = errors.Is, cudatest.New
)

func launch(vram.StreamID, vram.Ptr) {}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func main() {
	store, err = tiered.Open(tiered.Options{Device: "sim", VRAM: 64 << 20, RAM: 64 << 20})
	must(err)
	model, err = store.LoadWith(ctx, path, tiered.LoadOptions{Name: "base"})
	must(err)
	base, c = model, store.Consumer(stream)
	consumer = c
	blocks[os.Args[1]]()
}
