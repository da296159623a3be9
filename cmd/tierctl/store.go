package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/forecast"
	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/trace"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// storeFlags shape a store. The zero value gives the defaults.
type storeFlags struct {
	device      string
	vram, ram   size.Size
	clientVRAM  size.Size // for serve
	reads       nvme.Mode
	cache       cacheFlags
	pack        bool
	schedule    bool // for commands that call defineSchedule
	simLink     int64
	trace       string
	logEvery    time.Duration // for commands that call defineLogStats
	socketGroup string
	socket      string // for those that call defineSocket
}

func (f *storeFlags) define(cmd *cobra.Command) {
	f.defineDevices(cmd, "auto (cuda:0 where a driver answers, else none), cuda:N, sim, none, a list such as cuda:0,cuda:1, or all (default auto)")
	define(cmd, &f.vram, settings.ParseBudget, "vram SIZE", "each device's VRAM budget, such as 20GiB, or 50% of the device (default 4/5 of what is free)")
	define(cmd, &f.ram, settings.ParseBudget, "ram SIZE", "RAM budget, such as 48GiB, or 50% of the tightest limit (default half of what is free)")
	define(cmd, &f.reads, settings.ParseReads, "reads MODE", "how files are read: auto, nomap or buffered (default auto)", "auto", "nomap", "buffered")
	f.definePack(cmd, "move weights packed, and pack what the cache folder lacks")
	cmd.Flags().StringVar(&f.trace, "trace", "", "record a trace of the first device, for simulate, in `FILE`")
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

// withStore opens the devices and a store on them, and closes all after use.
func (f *storeFlags) withStore(con *console, use func(*tiered.Store) error) error {
	devices, err := f.openDevices()
	if err != nil {
		return err
	}
	return errors.Join(f.withStoreOn(con, devices, use), settings.CloseDevices(devices))
}

// withStoreOn is withStore for devices that are open already, and stay so.
func (f *storeFlags) withStoreOn(con *console, devices []vram.Device, use func(*tiered.Store) error) (err error) {
	opts, err := f.options(con, devices)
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
		con.noteTraced(settings.Labels(devices))
	}
	store, err := tiered.OpenOn(opts, devices...)
	if err != nil {
		return err
	}
	if err = f.giveShares(store); err == nil {
		err = use(store)
	}
	return errors.Join(err, store.Close())
}

// giveShares gives each device a --vram share of its own memory. The store opened with that of the smallest.
func (f *storeFlags) giveShares(store *tiered.Store) error {
	if f.vram.Percent == 0 || len(store.Devices()) == 1 {
		return nil
	}
	return backend.Each(store.Devices(), func(device string) error {
		view, err := store.On(device)
		if err != nil {
			return err
		}
		own, err := settings.Written{VRAM: f.vram}.Resolve(view.Device())
		if err != nil {
			return err
		}
		return view.SetVRAM(context.Background(), own.VRAM)
	})
}

func (f *storeFlags) options(con *console, devices []vram.Device) (tiered.Options, error) {
	dev := settings.Smallest(devices)
	if dev.Info().Host && f.vram != (size.Size{}) {
		con.warn("--vram has no effect on the device none, where weights stay in RAM")
	}
	r, err := settings.Written{
		VRAM: f.vram, RAM: f.ram, CacheSize: f.cache.limit, CacheDir: f.cache.dir, Socket: f.socket,
	}.Resolve(dev)
	quota, quotaErr := settings.Quota(f.clientVRAM, devices)
	return tiered.Options{
		VRAM: r.VRAM, ClientVRAM: quota, RAM: r.RAM, Reads: f.reads,
		Pack: f.pack, CacheDir: r.CacheDir, CacheSize: r.CacheSize,
		Logger: con.logger(), LogEvery: f.logEvery, Socket: r.Socket, SocketGroup: f.socketGroup,
	}, cmp.Or(err, quotaErr)
}
