package tiered_test

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"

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
	const size = 512 * 1024 * 2
	tensors := map[string]any{}
	for i := range 3 {
		tensors[fmt.Sprintf("model.layers.%d.weight", i)] = map[string]any{
			"dtype": "BF16", "shape": []int{512, 1024}, "data_offsets": []int{i * size, (i + 1) * size},
		}
	}
	header, err := json.Marshal(tensors)
	if err != nil {
		log.Fatal(err)
	}
	file := slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header, make([]byte, 3*size))
	if err := os.WriteFile(filepath.Join(dir, "model.safetensors"), file, 0o600); err != nil {
		log.Fatal(err)
	}
	return dir
}
