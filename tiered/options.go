package tiered

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/sysinfo"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Options shape a store. The zero value works.
type Options struct {
	// Device is "cuda:N", "sim", "none" or, by default, "auto": cuda:0 where a
	// driver answers, and else none. With none, leases point into RAM. A driver
	// that is there but fails gives none too, and Logger gets the cause.
	Device string
	// Backend is an open device to use instead, such as a simulator with options
	// of its own. It stays the caller's to close, after the store.
	Backend vram.Device

	// VRAM is the budget of device memory, in bytes. The default is four fifths
	// of what is free, which leaves the engine the rest. The device none ignores it.
	VRAM int64
	// RAM is the budget of host memory, staging included. The default is half of
	// what the tightest limit leaves free, be it the machine's or a cgroup's.
	RAM int64

	// Reads says how files are read. The default maps what the page cache holds
	// and reads the rest directly.
	Reads nvme.Mode

	// Pack moves and caches BF16 weights in a lossless form two thirds their size,
	// kept in the cache folder. What is not packed yet is packed in the background.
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

	// Logger gets warnings and snapshots. The default discards them.
	Logger *slog.Logger
	// LogEvery, if positive, logs a snapshot at this interval and at Close.
	LogEvery time.Duration
	// Trace, if set, gets a trace of the store's whole life. See [Store.Record].
	Trace io.Writer
}

// minRAM holds a few of the smallest staging chunks.
const minRAM = 64 << 10

// openDevice returns the device, and a function that closes it if it is ours.
func (o *Options) openDevice() (dev vram.Device, closeDevice func() error, err error) {
	switch {
	case o.Backend != nil && o.Device != "":
		return nil, nil, fmt.Errorf("%w: set Device or Backend, not both", ErrArgument)
	case o.Backend != nil:
		return o.Backend, func() error { return nil }, context.Cause(o.Backend.Alive())
	case o.Device == "sim" && o.VRAM > 0:
		dev, err = vram.NewSim(vram.SimOptions{Memory: max(o.VRAM, o.VRAM+(4<<30))})
	default:
		dev, err = vram.Open(o.Device)
	}
	if err != nil {
		return nil, nil, err
	}
	return dev, dev.Close, nil
}

// complete fills in the defaults for dev and validates the result.
func (o *Options) complete(dev vram.Device) error {
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	for _, warning := range settings.DeviceWarnings(dev) {
		o.Logger.Warn(warning)
	}
	if o.CacheSize < 0 {
		return fmt.Errorf("%w: the cache size is negative", ErrArgument)
	}
	info := dev.Info()
	if o.RAM == 0 {
		mem, err := sysinfo.Memory()
		if err != nil {
			return fmt.Errorf("finding a default RAM budget: %w; set one", err)
		}
		o.RAM = max(mem.Available/2, minRAM)
	}
	if o.VRAM == 0 && !info.Host {
		free, _, err := dev.Memory()
		if err != nil {
			return err
		}
		if o.VRAM = free / 5 * 4 / info.Granule * info.Granule; o.VRAM == 0 {
			return fmt.Errorf("%w: %s has %s free; see what holds it with nvidia-smi", ErrOutOfMemory, info.Name, size.Format(free))
		}
	}
	return errors.Join(checkRAM(o.RAM), checkVRAM(dev, o.VRAM))
}

func (o *Options) cache() nvme.CacheOptions {
	return nvme.CacheOptions{Dir: o.CacheDir, Limit: o.CacheSize, Mode: o.Reads, Logger: o.Logger}
}

func checkRAM(budget int64) error {
	if budget < minRAM {
		return fmt.Errorf("%w: a RAM budget of %d bytes leaves no room for staging; give at least %s", ErrArgument, budget, size.FormatUp(minRAM))
	}
	return nil
}

func checkVRAM(dev vram.Device, budget int64) error {
	if budget < 0 {
		return fmt.Errorf("%w: the VRAM budget is negative", ErrArgument)
	}
	if dev.Info().Host {
		return nil
	}
	_, total, err := dev.Memory()
	if err == nil && budget > total {
		return fmt.Errorf("%w: the VRAM budget of %s exceeds the %s that %s has; lower it",
			ErrArgument, size.Format(budget), size.Format(total), dev.Info().Name)
	}
	return err
}

// reading returns how a store with these options reads checkpoints.
func (o *Options) reading(alone bool, c *stats.Counters) remote.Options {
	return remote.Options{Cache: o.cache(), Counters: c, Logger: o.Logger, Alone: alone}
}
