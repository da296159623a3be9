// Package pack keeps a model's floating-point tensors packed in the cache folder, and
// lays them out for a decoder.
//
// A [Set] cuts the tensors of each file and dtype into segments. Each is one cache entry,
// so packing resumes by segment and processes share the work. What is stored
// knows nothing of groups or blocks: an [Image] arranges any ranges of the files
// as parcels, taking frames from the segments and all else from the files themselves.
//
// The cache checks every byte that an Image reads from a segment. A Set holds its
// segments open, so none is evicted before Close. docs/packing.md gives the format.
package pack
