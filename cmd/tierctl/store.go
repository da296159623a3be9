package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/forecast"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/trace"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// simMemory is the size of the simulated device, unless the budget is larger.
const simMemory = 4 << 30

// storeFlags shape a store. The zero value gives the defaults.
type storeFlags struct {
	device      string
	vram, ram   size.Size
	reads       nvme.Mode
	cache       cacheFlags
	pack        bool
	simLink     int64
	trace       string
	logEvery    time.Duration // for commands that call defineLogStats
	socketGroup string
	socket      string // for those that call defineSocket
}

func (f *storeFlags) define(cmd *cobra.Command) {
	f.defineDevice(cmd, "auto (cuda:0 where a driver answers, else none), cuda:N, sim or none (default auto)")
	define(cmd, &f.vram, settings.ParseBudget, "vram SIZE", "VRAM budget, such as 20GiB, or 50% of the device (default 4/5 of what is free)")
	define(cmd, &f.ram, settings.ParseBudget, "ram SIZE", "RAM budget, such as 48GiB, or 50% of the tightest limit (default half of what is free)")
	define(cmd, &f.reads, settings.ParseReads, "reads MODE", "how files are read: auto, nomap or buffered (default auto)", "auto", "nomap", "buffered")
	f.definePack(cmd, "move BF16 weights packed, and pack what the cache folder lacks")
	cmd.Flags().StringVar(&f.trace, "trace", "", "record a trace for simulate in `FILE`")
	define(cmd, &f.simLink, parseRate, "sim-link RATE", "speed of the sim device's link, such as 25GB/s (default unlimited)")
}

func (f *storeFlags) definePack(cmd *cobra.Command, usage string) {
	f.cache.define(cmd)
	cmd.Flags().BoolVar(&f.pack, "pack", false, usage)
}

// forecast lays out the checkpoint at path as a store with these flags would.
func (f *storeFlags) forecast(ctx context.Context, path string, device vram.Info) (*forecast.Model, error) {
	cache, err := f.cache.options()
	if err != nil {
		return nil, err
	}
	return forecast.Open(ctx, path, device, cache, f.pack)
}

func (f *storeFlags) defineDevice(cmd *cobra.Command, usage string) {
	define(cmd, &f.device, parseDevice, "device NAME", usage, "auto", "cuda:0", "sim", "none")
}

// withStore opens the device and a store on it, and closes both after use.
func (f *storeFlags) withStore(con *console, use func(*tiered.Store) error) error {
	dev, err := f.openDevice()
	if err != nil {
		return err
	}
	return errors.Join(f.withStoreOn(con, dev, use), dev.Close())
}

// withStoreOn is withStore for a device that is open already, and stays so.
func (f *storeFlags) withStoreOn(con *console, dev vram.Device, use func(*tiered.Store) error) (err error) {
	opts, err := f.options(con, dev)
	if err != nil {
		return err
	}
	if f.trace != "" {
		file, openErr := trace.Create(f.trace)
		if openErr != nil {
			return fmt.Errorf("--trace: %w", openErr)
		}
		defer func() { err = errors.Join(err, file.Close()) }()
		opts.Trace = file
	}
	store, err := tiered.Open(opts)
	if err != nil {
		return err
	}
	return errors.Join(use(store), store.Close())
}

func (f *storeFlags) openDevice() (vram.Device, error) {
	if f.device == "sim" {
		return vram.NewSim(vram.SimOptions{Memory: max(simMemory, f.vram.Bytes), Link: float64(f.simLink)})
	}
	if f.simLink != 0 {
		return nil, usagef("--sim-link needs --device sim")
	}
	return vram.Open(f.device)
}

func (f *storeFlags) options(con *console, dev vram.Device) (tiered.Options, error) {
	if dev.Info().Host && f.vram != (size.Size{}) {
		con.warn("--vram has no effect on the device none, where weights stay in RAM")
	}
	r, err := settings.Written{
		VRAM: f.vram, RAM: f.ram, CacheSize: f.cache.limit, CacheDir: f.cache.dir, Socket: f.socket,
	}.Resolve(dev)
	return tiered.Options{
		Backend: dev, VRAM: r.VRAM, RAM: r.RAM, Reads: f.reads,
		Pack: f.pack, CacheDir: r.CacheDir, CacheSize: r.CacheSize,
		Logger: con.logger(), LogEvery: f.logEvery, Socket: r.Socket, SocketGroup: f.socketGroup,
	}, err
}
