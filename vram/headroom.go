package vram

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

const spareMappings = 64

// headroom keeps a few of the process's mappings spare. At vm.max_map_count Linux refuses
// every mmap, even one that would take mappings away, and the Go runtime's too. So the
// spares are given up when the limit is met, and nothing more is mapped until they are back.
type headroom struct {
	mu     sync.Mutex
	spares []byte // each page is a mapping, since its neighbours have another protection
}

// grow runs a call that adds mappings.
func (h *headroom) grow(call func() error) error {
	h.mu.Lock()
	err := h.take()
	h.mu.Unlock()
	if err == nil {
		err = call()
	}
	if errors.Is(err, unix.ENOMEM) {
		h.release()
	}
	return explainLimit(err)
}

// shrink runs a call that takes mappings away.
func (h *headroom) shrink(call func() error) error {
	err := call()
	if errors.Is(err, unix.ENOMEM) {
		h.release()
		err = call()
	}
	return explainLimit(err)
}

func (h *headroom) take() (err error) {
	if h.spares != nil {
		return nil
	}
	page := os.Getpagesize()
	// Shared, so that it merges with no other mapping, and unmapping it splits none.
	h.spares, err = unix.Mmap(-1, 0, spareMappings*page, unix.PROT_NONE, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
	for i := 1; i < spareMappings && err == nil; i += 2 {
		err = unix.Mprotect(h.spares[i*page:][:page], unix.PROT_READ)
	}
	if err != nil {
		h.drop()
	}
	return err
}

func (h *headroom) release() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.drop()
}

func (h *headroom) drop() {
	if h.spares != nil {
		_ = unix.Munmap(h.spares) // whole mappings always go
		h.spares = nil
	}
}

func explainLimit(err error) error {
	if errors.Is(err, unix.ENOMEM) {
		return fmt.Errorf("%w; if memory is free, the process has too many mappings: unload a model, or raise vm.max_map_count with sysctl", err)
	}
	return err
}
