package share

import (
	"encoding/json"
	"errors"
	"io/fs"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/vram"
)

// Codes carry the sentinels across the socket. The first that matches an error names it.
var Codes = control.Codes{
	{Name: "device_lost", Err: vram.ErrLost},
	{Name: "not_found", Err: errs.ErrNotFound},
	{Name: "argument", Err: errs.ErrArgument},
	{Name: "closed", Err: errs.ErrClosed},
	{Name: "released", Err: errs.ErrReleased},
	{Name: "too_large", Err: errs.ErrTooLarge, Detail: tooLargeDetail},
	{Name: "busy", Err: errs.ErrBusy},
	{Name: "leased", Err: errs.ErrLeased},
	{Name: "damaged", Err: nvme.ErrDamaged},
	{Name: "cache_full", Err: nvme.ErrCacheFull},
	{Name: "cache_unwritable", Err: nvme.ErrCacheUnwritable},
	{Name: "cache_version", Err: nvme.ErrCacheVersion},
	{Name: "changed", Err: nvme.ErrChanged},
	{Name: "invalid_checkpoint", Err: checkpoint.ErrInvalid},
	{Name: "still_lent", Err: vram.ErrStillLent},
	{Name: "no_device", Err: vram.ErrNoDevice},
	{Name: "out_of_memory", Err: vram.ErrOutOfMemory},
	{Name: "no_file", Err: fs.ErrNotExist},
	{Name: "origin", Err: remote.ErrOrigin},
}

func tooLargeDetail(err error) any {
	e, ok := errors.AsType[*errs.TooLargeError](err)
	if !ok {
		return nil
	}
	return map[string]any{"tier": e.Tier, "budget_bytes": e.Budget, "needed_bytes": e.Needed}
}

// WithDetail returns a server's error as the type that it had there, if it has one.
func WithDetail(err error) error {
	var detail struct {
		Tier   string `json:"tier"`
		Budget int64  `json:"budget_bytes"`
		Needed int64  `json:"needed_bytes"`
	}
	if e, ok := errors.AsType[*control.Error](err); ok && errors.Is(err, errs.ErrTooLarge) && json.Unmarshal(e.Detail, &detail) == nil {
		return &errs.TooLargeError{Tier: detail.Tier, Budget: detail.Budget, Needed: detail.Needed, Message: e.Message}
	}
	return err
}
