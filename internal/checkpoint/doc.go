// Package checkpoint finds the files of a model, validates their headers and
// says where each tensor's bytes lie. It reads safetensors and GGUF, and never
// reads the tensors themselves.
//
// [Open] turns a path into a [Checkpoint]. [Groups] derives from tensor names
// what is acquired together, and [Tensor.Slice] locates part of a tensor.
//
// Files are untrusted. Every size is checked before it is used, and the limits
// in limits.go bound time and memory. Errors, warnings and the model's name are
// safe to print; tensor names, group names and metadata are as the file has
// them, so pass them through text.Safe first.
package checkpoint
