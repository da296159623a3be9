// Package kernel compiles, caches and launches GPU kernels.
//
// A kernel is called through a type of its own, whose method takes its
// arguments and counts the launch: [Decoder] is the one for packed weights.
// Its code comes from the first of these that has it: memory, the cache folder,
// NVRTC, or PTX embedded in the binary.
//
// docs/packing.md has the rules of the caches, and how to add a kernel.
package kernel
