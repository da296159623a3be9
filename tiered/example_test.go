package tiered_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/tiered"
)

// An engine runs a model of 3 MiB in 2 MiB of VRAM, a layer at a time.
func Example() {
	path := writeModel()
	defer os.RemoveAll(path)
	ctx := context.Background()

	// Leave Device out to use the GPU.
	store, err := tiered.Open(tiered.Options{Device: "sim", VRAM: 2 << 20, RAM: 8 << 20})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	model, err := store.Load(ctx, path)
	if err != nil {
		log.Fatal(err)
	}

	consumer := store.Consumer(0) // the CUDA stream that the kernels run on
	for _, group := range model.Info().Groups {
		lease, err := consumer.Acquire(ctx, model, group.Name)
		if err != nil {
			log.Fatal(err)
		}
		for w := range lease.Tensors() {
			fmt.Println(w.Name, w.DType, w.Shape) // launch kernels on w.Ptr here
		}
		// The memory is reused only once the stream has passed this point.
		if err := lease.Release(); err != nil {
			log.Fatal(err)
		}
	}
	fmt.Println("peak VRAM:", store.Stats().VRAMPeak>>20, "MiB")

	// Output:
	// model.layers.0.weight BF16 [512 1024]
	// model.layers.1.weight BF16 [512 1024]
	// model.layers.2.weight BF16 [512 1024]
	// peak VRAM: 2 MiB
}

// writeModel returns a new folder with a small checkpoint in it.
func writeModel() string {
	dir, err := os.MkdirTemp("", "model")
	if err != nil {
		log.Fatal(err)
	}
	tensors := make([]synth.Tensor, 3)
	for i := range tensors {
		tensors[i] = synth.Tensor{Name: fmt.Sprintf("model.layers.%d.weight", i), DType: "BF16", Shape: []int64{512, 1024}}
	}
	if err := synth.Write(filepath.Join(dir, "model.safetensors"), tensors, synth.Noise(1)); err != nil {
		log.Fatal(err)
	}
	return dir
}
