package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"sync/atomic"
	"testing"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func sims(t *testing.T, options ...vram.SimOptions) (devices []vram.Device) {
	for _, o := range options {
		dev, err := vram.NewSim(o)
		mustServe(t, err)
		t.Cleanup(func() { dev.Close() })
		devices = append(devices, dev)
	}
	return devices
}

// serveOn runs a daemon on the devices while use does.
func serveOn(t *testing.T, devices []vram.Device, args []string, use func(*daemon, *embedder)) {
	d := newDaemon(t)
	flags, err := parseServe(append(args, "--metrics=127.0.0.1:0")...)
	mustServe(t, err)
	con := newConsole(io.Discard, d)
	mustServe(t, flags.withStoreOn(con, devices, func(store *tiered.Store) (err error) {
		ctx, stop := context.WithCancel(t.Context())
		done := make(chan error)
		go func() { done <- flags.serve(ctx, con.logger(), store) }()
		defer func() { stop(); err = <-done }()
		d.notified("STATUS=loading")
		d.notified("READY=1")
		use(d, &embedder{t: t, store: store})
		return nil
	}))
}

func TestCommandsShowEachDevice(t *testing.T) {
	path, devices := writeServed(t), sims(t, vram.SimOptions{Name: "sim:0", Memory: 64 << 20}, vram.SimOptions{Name: "sim:1", Memory: 32 << 20})
	serveOn(t, devices, []string{path, "--vram=50%", "--client-vram=25%"}, func(d *daemon, e *embedder) {
		e.expect(exitOK, "budget", `of 48 MiB\n(.*\n)+sim:0 .* 32 MiB\nsim:1 .* 16 MiB\n`)
		e.expect(exitFailure, "budget --device sim:0,sim:2 --vram 1MiB", "no device sim:2; it has sim:0,sim:1")
		e.expect(exitOK, "budget --device sim:1 --vram 12MiB", `sim:0 .* 32 MiB\nsim:1 .* 12 MiB\n`)

		client, err := tiered.ConnectTo(t.Context(), d.socket, "sim:1")
		e.check(err)
		defer client.Close()
		m, err := client.Load(t.Context(), path)
		e.check(err)
		lease, err := client.Consumer(0).Acquire(t.Context(), m, m.Info().Groups[0].Name)
		e.check(err)
		defer func() { e.check(lease.Release()) }()

		e.expect(exitOK, "ls", `m on sim:0 +192 KiB +0 B .*\nm on sim:1 +192 KiB +64 KiB .*held by.*\n\nCLIENT.*HOLDS +QUOTA\n.* on sim:1 +1 .* 64 KiB +8 MiB\n`)
		e.expect(exitOK, "ls m", `m on sim:1, from .*\s+GROUP.*\nlayers.0.experts.0 +VRAM`)
		e.expect(exitOK, "top --once", `Device +2 devices \(simulated(.*\n)+sim:0 .* of 32 MiB .*\nsim:1 .* of 12 MiB (.*\n)+sim:1 m .*VRAM 33%`)
		e.expect(exitOK, "stats", `sim:0 +0 .* 32 MiB .*\nsim:1 .* 12 MiB +64 KiB `)
		e.expect(exitOK, "stats --watch --rates --count 1 --interval 1ms", `sim:0,sim:1, healthy\n.* sim:0, healthy\n.* sim:1, healthy\n$`)
		e.expect(exitOK, "stats --reset --json", `(?s)"bytes_uploaded": 65536.*"devices".*"bytes_uploaded": 0.*"bytes_uploaded": 65536`)
		e.expect(exitOK, "warm m", `^m on sim:0, 192 KiB: 192 KiB in VRAM.*\nm on sim:1, 192 KiB: 192 KiB in VRAM`)
		e.expect(exitOK, "trace "+t.TempDir()+"/t --duration 1ms", "covers sim:0 alone")
	})
}

func TestServeOutlivesAllButTheLastDevice(t *testing.T) {
	var broken [2]atomic.Bool
	fault := func(i int) func(string) error {
		return func(string) error {
			if broken[i].Load() {
				return vram.ErrLost
			}
			return nil
		}
	}
	path, devices := writeServed(t), sims(t, vram.SimOptions{Name: "sim:0", Fault: fault(0)}, vram.SimOptions{Name: "sim:1", Fault: fault(1)})
	serveOn(t, devices, []string{path}, func(d *daemon, e *embedder) {
		broken[0].Store(true)
		if body := d.get("/healthz", 200); body[:len("degraded: ")] != "degraded: " {
			t.Errorf("/healthz says %q", body)
		}
		d.get("/readyz", 200)
		e.expect(exitOK, "ls", `sim:0 .* lost\nsim:1 .* healthy\n`)
		e.expect(exitOK, "top --once", `sim:0 .* LOST\nsim:1 .* link `)
		e.expect(exitOK, "load --name later "+writeServed(t), "later on sim:1")
		e.expect(exitOK, "pin later", "later on sim:1, 192 KiB: 192 KiB in VRAM")
		e.expect(exitOK, "budget --vram 1MiB --ram 8MiB", `(?s)of 8 MiB.*sim:1 .* 1 MiB\n`)
		e.expect(exitOK, "sleep m", "asleep")
		e.expect(exitOK, "unload m", "Unloaded")
		if _, err := tiered.ConnectTo(t.Context(), d.socket, "sim:0"); !errors.Is(err, tiered.ErrDeviceLost) {
			t.Errorf("connecting to the lost device: %v", err)
		}
		broken[1].Store(true)
		d.get("/healthz", 503)
		d.get("/readyz", 503)
	})
}

func TestDevicesAndQuotaComeFromEachSource(t *testing.T) {
	for _, source := range []func() []string{
		func() []string { return []string{"--device=sim:0, sim:1", "--client-vram=1GiB"} },
		func() []string {
			return []string{"--config", writeConfig(t, "device = ['sim:0', 'sim:1']\nclient-vram = '1GiB'")}
		},
		func() []string {
			t.Setenv("TIERSTORE_DEVICE", "sim:0,sim:1")
			t.Setenv("TIERSTORE_CLIENT_VRAM", "1GiB")
			return nil
		},
	} {
		args := source()
		f, err := parseServe(args...)
		mustServe(t, err)
		if f.device != "sim:0,sim:1" || f.clientVRAM != (size.Size{Bytes: 1 << 30}) {
			t.Errorf("%q: devices %q, quota %v", args, f.device, f.clientVRAM)
		}
	}
}

func TestAPlanCountsRAMAndTheDiskOnce(t *testing.T) {
	e, path := &embedder{t: t}, plannedShapes(t)["equal"]
	plan := func(devices string) (r planReport) {
		out := e.expect(exitOK, "plan --json --vram 3MiB --ram 2MiB --link 1GB/s "+path+" --device "+devices, "")
		e.check(json.Unmarshal([]byte(out), &r))
		return r
	}
	one, two := plan("sim"), plan("sim:0,sim:1")
	if one.Read == 0 || two.Read != one.Read || two.Placement.RAM != one.Placement.RAM || two.QuietRAM != one.QuietRAM {
		t.Errorf("RAM and disk: %+v for one device, and %+v for two", one.Forecast, two.Forecast)
	}
	if two.Uploaded != 2*one.Uploaded || two.MaxPasses != one.MaxPasses {
		t.Errorf("one link moves %d at %g passes a second, and two %d at %g", one.Uploaded, one.MaxPasses, two.Uploaded, two.MaxPasses)
	}
}
