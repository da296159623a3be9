package checkpoint

import "github.com/tierstore/tierstore/internal/checkpoint/jsonscan"

// Limits on what Open accepts. docs/formats.md lists them for users.
const (
	maxSafetensorsHeader = 100_000_000 // bytes; the format's own limit
	maxGGUFHeader        = 256 << 20   // bytes, metadata included
	maxIndexBytes        = 256 << 20
	maxShards            = 1 << 14
	maxTensors           = 1 << 22 // in all files together
	maxMetadataEntries   = 1 << 20 // in one file
	maxNameBytes         = 4096    // of a tensor, a shard or a metadata key
	maxDims              = 32
	maxNesting           = jsonscan.MaxDepth

	// Longer metadata values are summarised rather than refused.
	maxMetadataValue = 1024
)
