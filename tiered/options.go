package tiered

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Options shape a store. The zero value works.
type Options struct {
	// Device is "cuda:N", "sim", "none" or, by default, "auto": cuda:0 where a
	// driver answers, and else none. With none, leases point into RAM. A driver
	// that is there but fails gives none too, and Logger gets the cause.
	//
	// Several are a list, "cuda:0,cuda:1", or "all" for every GPU. Each has a VRAM budget,
	// a policy and a health of its own, and they share all else. See [Store.On].
	Device string
	// Backend is an open device to use instead, such as a simulator with options
	// of its own. It stays the caller's to close, after the store.
	Backend vram.Device

	// VRAM is the budget of each device, in bytes. The default is four fifths
	// of what is free, which leaves the engine the rest. The device none ignores it.
	VRAM int64
	// RAM is the budget of host memory, staging included. The default is half of
	// what the tightest limit leaves free, be it the machine's or a cgroup's.
	RAM int64

	// Reads says how files are read. The default maps what the page cache holds
	// and reads the rest directly.
	Reads nvme.Mode

	// Pack moves and caches weights in a lossless form, kept in the cache folder: BF16 at two thirds of its
	// size, and F8_E4M3, F16 and F32 at five sixths. What is not packed yet is packed in the background.
	// Decoding takes a 32nd of the top tier's budget, and at most 64 MiB.
	Pack bool

	// CacheDir is the folder of published and packed weights, made when it is first written to.
	// The default is $TIERSTORE_CACHE_DIR, and else tierstore in [os.UserCacheDir].
	CacheDir string
	// CacheSize is that folder's limit, in bytes. The default is half of its
	// disk, or four fifths of what other files leave free if that is less.
	CacheSize int64

	// Socket, if set, is the path of a control socket for tierctl, such as
	// [DefaultSocket]. Whoever may connect, the same user or root, can change the store.
	Socket string
	// SocketGroup, a name or a gid, lets that group's members use the socket too, with all that it allows.
	SocketGroup string
	// ClientVRAM, if set, is the most that one client of the socket may lease and pin, in bytes.
	// A client at that quota makes room from its own weights, or waits. Its pins end with it.
	ClientVRAM int64

	// Logger gets warnings and snapshots. The default discards them.
	Logger *slog.Logger
	// LogEvery, if positive, logs a snapshot at this interval and at Close.
	LogEvery time.Duration
	// Trace, if set, gets a trace of the store's whole life. See [Store.Record].
	Trace io.Writer
}

// complete fills in the defaults and validates the result. It returns the budget of each device's top tier.
func (o *Options) complete(devices []vram.Device) (budgets []int64, err error) {
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	if err := settings.CheckDevices(devices); err != nil {
		return nil, err
	}
	for _, warning := range settings.DeviceWarnings(devices[0]) {
		o.Logger.Warn(warning)
	}
	switch {
	case o.CacheSize < 0:
		return nil, fmt.Errorf("%w: the cache size is negative", ErrArgument)
	case o.ClientVRAM < 0:
		return nil, fmt.Errorf("%w: the clients' quota is negative", ErrArgument)
	case o.RAM == 0:
		if o.RAM, err = settings.DefaultRAM(); err != nil {
			return nil, err
		}
	}
	budgets, err = settings.VRAMBudgets(devices, o.VRAM)
	if err = errors.Join(settings.CheckRAM(o.RAM), err); err == nil && devices[0].Info().Host {
		budgets[0] = o.RAM
	}
	return budgets, err
}

// reading returns how a store with these options reads checkpoints.
func (o *Options) reading(c *stats.Counters) remote.Options {
	cache := nvme.CacheOptions{Dir: o.CacheDir, Limit: o.CacheSize, Mode: o.Reads, Logger: o.Logger}
	return remote.Options{Cache: cache, Counters: c, Logger: o.Logger}
}
