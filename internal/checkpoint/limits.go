package checkpoint

import (
	"sync/atomic"

	"github.com/tierstore/tierstore/internal/checkpoint/jsonscan"
)

// Limits on what Open accepts. docs/reference/limits.md lists them for users.
const (
	maxSafetensorsHeader = 100_000_000 // bytes; the format's own limit
	maxGGUFHeader        = 256 << 20   // bytes, metadata included
	maxIndexBytes        = 256 << 20
	maxShards            = 1 << 14
	maxMetadataEntries   = 1 << 20 // in one file
	maxNameBytes         = 4096    // of a tensor, a shard or a metadata key
	maxDims              = 32
	maxNesting           = jsonscan.MaxDepth

	maxPipelineIndexBytes = 1 << 20

	// In all files together.
	maxHeaderBytes = 512 << 20
	maxTensors     = 1 << 22
	maxModelBytes  = 64 << 40 // a layout has a block for every 32 MiB, and a sparse or remote file claims any size

	// Longer metadata values are summarised rather than refused.
	maxMetadataValue = 1024
)

// tally counts what a model's files hold between them. They are read in parallel
// and their headers are kept, so limits on each file alone would bound nothing.
type tally struct {
	headerBytes, tensors, dataBytes atomic.Int64
}

func (t *tally) addHeader(bytes int64) error {
	if t.headerBytes.Add(bytes) > maxHeaderBytes {
		return refuse(splitModel, "the model's headers together are larger than the limit of %d MiB", maxHeaderBytes>>20)
	}
	return nil
}

func (t *tally) addTensors(n int) error {
	if t.tensors.Add(int64(n)) > maxTensors {
		return refuse(splitModel, "the model has more tensors than the limit of %d", maxTensors)
	}
	return nil
}

func (t *tally) addData(tensors []Tensor) error {
	var bytes int64 // they lie apart in one file, so this cannot overflow
	for i := range tensors {
		bytes += tensors[i].Bytes
	}
	if bytes > maxModelBytes || t.dataBytes.Add(bytes) > maxModelBytes {
		return refuse(splitModel, "the model is larger than the limit of %d TiB", maxModelBytes>>40)
	}
	return nil
}
