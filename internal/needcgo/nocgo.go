//go:build !cgo

package needcgo

var _ int = "tierstore needs cgo: install a C compiler and set CGO_ENABLED=1"
