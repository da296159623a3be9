// What the manual's Go uses without defining it. The test appends the blocks, and runs one a process.
package main

import (
	"context"
	"errors"
	"os"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

var (
	blocks = map[string]func(){}

	ctx         = context.Background()
	path        = os.Args[2]
	store       *tiered.Store
	model, base *tiered.Model
	c           *tiered.Consumer
	err         error

	stream      vram.StreamID
	qkv         vram.Ptr
	rank, share int64 = 1, 32
	adapterName       = "adapter"

	_ = errors.Is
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
	blocks[os.Args[1]]()
}
