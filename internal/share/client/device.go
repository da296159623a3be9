package client

import (
	"fmt"
	"strings"

	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/vram"
)

// wish turns this process's name for a device into what a server knows it by: each numbers the GPUs in its own way.
func wish(device string) (wire.BorrowParams, error) {
	name := strings.TrimSuffix(device, repetition(device))
	switch {
	case device == "" || device == "auto":
		return wire.BorrowParams{}, nil
	case device == "all" || strings.Contains(device, ","):
		return wire.BorrowParams{}, fmt.Errorf("%w: a connection is to one device, not %s; connect once for each", errs.ErrArgument, errs.Quote(device))
	case !strings.HasPrefix(name, "cuda"):
		return wire.BorrowParams{Device: device}, nil
	}
	dev, err := vram.Open(name)
	if err != nil {
		return wire.BorrowParams{}, err
	}
	return wire.BorrowParams{Device: device, UUID: dev.Info().UUID}, dev.Close()
}

// repetition returns the "#2" of a device that is listed again.
func repetition(name string) string {
	if i := strings.IndexByte(name, '#'); i >= 0 {
		return name[i:]
	}
	return ""
}
