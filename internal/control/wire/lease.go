package wire

import (
	"cmp"
	"strings"

	"github.com/tierstore/tierstore/vram"
)

// The methods by which a client borrows weights.
const (
	Borrow   = "borrow"
	Attach   = "attach"
	Acquire  = "acquire"
	Export   = "export"
	Hint     = "hint"
	Priority = "priority"
	Pack     = "pack"
	Leave    = "leave"
)

// A borrower's notices.
const (
	Release     = "release"
	Detach      = "detach"
	EndConsumer = "consumer.end"
	Hits        = "hits"
	Returned    = "returned"
)

// Recall is the server's notice.
const Recall = "recall"

// BorrowParams say which of the server's devices a client wants. The zero value means the first.
type BorrowParams struct {
	Device string `json:"device,omitempty"` // as the client names it
	UUID   string `json:"uuid,omitempty"`   // of a GPU, which then leaves only the name's "#2" to compare
}

// Matches reports whether l is the device wanted.
func (p BorrowParams) Matches(l Lender) bool {
	if p.UUID == "" {
		return p.Device == "" || p.Device == l.Label()
	}
	_, wanted, _ := strings.Cut(p.Device, "#")
	_, has, _ := strings.Cut(l.Label(), "#")
	return p.UUID == l.UUID && wanted == has
}

// Lender is the answer to Borrow.
type Lender struct {
	Device    string `json:"device"`         // "cuda:N", "sim" or "none"
	Name      string `json:"name,omitempty"` // among the server's devices, if that differs
	UUID      string `json:"uuid,omitempty"` // of a GPU
	Granule   int64  `json:"granule"`
	CacheDir  string `json:"cache_dir"`
	CacheSize int64  `json:"cache_size,omitempty"`
	Scratch   int64  `json:"scratch,omitempty"` // if it packs
	Quota     int64  `json:"quota,omitempty"`   // the most that the client may lease and pin
}

// Label returns the server's name for the device.
func (l Lender) Label() string { return cmp.Or(l.Name, l.Device) }

// AttachParams name a model that the client has opened too. Digest covers its files and its layout.
type AttachParams[G any] struct {
	LoadParams
	Digest string   `json:"digest"`
	Alone  bool     `json:"alone,omitempty"`
	With   []string `json:"with,omitempty"`
	Groups []G      `json:"groups,omitempty"`
}

// Attached is the answer to Attach.
type Attached struct {
	Model uint64 `json:"model"`
	Name  string `json:"name"`
}

// Use is for Acquire and Hint. The client numbers its consumers and leases; groups are by their place in the model.
type Use struct {
	Consumer int    `json:"consumer"`
	Lease    uint64 `json:"lease,omitempty"`
	Model    uint64 `json:"model"`
	Groups   []int  `json:"groups"`
}

// Granted is the answer to Acquire. With Keep, each group has a lease of its own, numbered on from Use.Lease.
type Granted struct {
	Blocks   []vram.Location `json:"blocks"` // of each group in turn
	Keep     bool            `json:"keep,omitempty"`
	Uploaded int64           `json:"uploaded,omitempty"`
	Read     int64           `json:"read,omitempty"`
}

// ExportParams ask for slabs under leases. The answer is a [vram.Loan] and a descriptor for each.
type ExportParams struct {
	Leases []uint64 `json:"leases"`
	Slabs  []uint64 `json:"slabs"`
}

// PriorityParams are for Priority.
type PriorityParams struct {
	Model    uint64 `json:"model"`
	Priority int    `json:"priority"`
}

// Recalled is the body of Recall, and of the Returned that answers it.
type Recalled struct {
	Slabs []uint64 `json:"slabs,omitempty"`
	Kept  bool     `json:"kept,omitempty"` // the leases that the client was told to keep
}
