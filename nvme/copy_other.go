//go:build !amd64

package nvme

// copyBytes is the copy that every mapped byte goes through. It must be Go: a fault in C cannot be recovered.
func copyBytes(dst, src []byte) { copy(dst, src) }
