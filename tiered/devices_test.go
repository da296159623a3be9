package tiered_test

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// fleet is a store on several devices, with a rig for each. They have one model between them.
type fleet struct {
	*tiered.Store
	model *tiered.Model
	rigs  []*rig
}

func newFleet(t *testing.T, f *fixture, opts tiered.Options, devices ...vram.Device) (fl fleet) {
	t.Helper()
	var err error
	fl.Store, err = tiered.OpenOn(opts, devices...)
	noError(t, err)
	t.Cleanup(func() {
		noError(t, fl.Close())
		if s := fl.Stats(); s.VRAMUsed|s.RAMUsed != 0 || s.RAMPeak > opts.RAM {
			t.Errorf("after Close: %v", s)
		}
	})
	fl.model, err = fl.Load(t.Context(), f.path)
	noError(t, err)
	for i, name := range fl.Devices() {
		view, err := fl.On(name)
		noError(t, err)
		fl.rigs = append(fl.rigs, (&rig{fixture: f, t: t, dev: devices[i], store: view, model: fl.model}).another())
	}
	return fl
}

func sims(t *testing.T, n int) (devices []vram.Device) {
	for i := range n {
		devices = append(devices, newSim(t, vram.SimOptions{Name: fmt.Sprintf("sim:%d", i)}))
	}
	return devices
}

// passAll has every rig take some passes, all at once.
func passAll(t *testing.T, passes int, rigs ...*rig) {
	t.Helper()
	var running errgroup.Group
	for _, r := range rigs {
		running.Go(func() (err error) {
			for _, g := range slices.Repeat(r.model.Info().Groups, passes) {
				err = errors.Join(err, r.try(t.Context(), g.Name))
			}
			return err
		})
	}
	noError(t, running.Wait())
}

func TestDevicesReadAndHoldAModelOnce(t *testing.T) {
	f := evenLayers(t, 32, 16*unit)
	opts := tiered.Options{VRAM: f.bytes / 2, RAM: f.bytes}
	alone := newFleet(t, f, opts, sims(t, 1)...)
	passAll(t, 3, alone.rigs...)
	one := alone.Stats()
	for name, play := range map[string]func(*testing.T, fleet){
		"together": func(t *testing.T, fl fleet) { passAll(t, 3, fl.rigs...) },
		"in turn": func(t *testing.T, fl fleet) {
			for _, r := range fl.rigs {
				passAll(t, 3, r)
			}
		},
		"each with a model of its own": func(t *testing.T, fl fleet) {
			for _, r := range fl.rigs {
				var err error
				r.model, err = r.store.Load(t.Context(), f.path)
				noError(t, err)
			}
			passAll(t, 3, fl.rigs...)
		},
	} {
		t.Run(name, func(t *testing.T) {
			fl := newFleet(t, f, opts, sims(t, 2)...)
			play(t, fl)
			two := fl.Stats()
			reads, held := float64(two.NVMeBytes)/float64(one.NVMeBytes), float64(two.RAMUsed-two.RAMReserved)/float64(one.RAMUsed-one.RAMReserved)
			t.Logf("of one device's: reads %.3f, weights in RAM %.3f, RAM's peak %.3f", reads, held, float64(two.RAMPeak)/float64(one.RAMPeak))
			if reads > 1.1 || held > 1.1 {
				t.Errorf("one device: %v\ntwo: %v", one, two)
			}
		})
	}
}

func TestRanksReadAFileOnceBetweenThem(t *testing.T) {
	const rows, columns = 256, 64 << 10
	f := writeFixture(t, 1, u8("w", rows, columns))
	for dim, size := range []int64{rows, columns} {
		fl := newFleet(t, f, tiered.Options{VRAM: f.bytes, RAM: ampleRAM}, sims(t, 2)...)
		file, err := os.Open(f.path)
		noError(t, err)
		noError(t, errors.Join(file.Sync(), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED), file.Close()))
		var before, after unix.Rusage
		noError(t, unix.Getrusage(unix.RUSAGE_SELF, &before))
		for rank, r := range fl.rigs {
			part := tiered.Part{Tensor: "w", Slice: &tiered.Slice{Dim: dim, Start: int64(rank) * size / 2, Stop: int64(rank+1) * size / 2}}
			r.model, err = r.store.LoadWith(t.Context(), f.path, tiered.LoadOptions{Groups: []tiered.Group{{Name: "share", Parts: []tiered.Part{part}}}})
			noError(t, err)
			l := r.hold("share")
			tensor, err := l.Tensor("w")
			noError(t, err)
			noError(t, verifyTensor(t.Context(), l, tensor, f.part(part)))
		}
		noError(t, unix.Getrusage(unix.RUSAGE_SELF, &after))
		if counted, fromDisk := int64(fl.Stats().NVMeBytes), 512*(after.Inblock-before.Inblock); max(counted, fromDisk) > f.bytes*11/10 {
			t.Errorf("along dimension %d: read %d, and %d from the disk, of %d", dim, counted, fromDisk, f.bytes)
		}
	}
}

func TestAnIdleDeviceGivesUpRAM(t *testing.T) {
	first, second := evenLayers(t, 32, 8*unit), evenLayers(t, 33, 8*unit)
	fl := newFleet(t, first, tiered.Options{VRAM: 32 * unit, RAM: first.bytes / 2}, sims(t, 2)...)
	passAll(t, 2, fl.rigs[0])
	r := fl.rigs[1]
	var err error
	r.fixture = second
	r.model, err = r.store.Load(t.Context(), second.path)
	noError(t, err)
	passAll(t, 4, r)
	if got := r.store.Status().Models[1].RAMBytes; got < first.bytes/8 {
		t.Errorf("the second device has %d bytes in RAM, of a budget of %d", got, first.bytes/2)
	}
}

func TestALostDeviceFailsOnlyItsOwn(t *testing.T) {
	var broken atomic.Bool
	doomed := newSim(t, vram.SimOptions{Name: "sim:0", Fault: func(string) error {
		if broken.Load() {
			return vram.ErrLost
		}
		return nil
	}})
	f := evenLayers(t, 8, 4*unit)
	fl := newFleet(t, f, tiered.Options{VRAM: 16 * unit, RAM: ampleRAM}, doomed, newSim(t, vram.SimOptions{Name: "sim:1"}))
	passAll(t, 2, fl.rigs...)
	broken.Store(true)
	if health, cause := fl.Health(); health != stats.Degraded || !errors.Is(cause, tiered.ErrDeviceLost) {
		t.Errorf("the store is %s: %v", health, cause)
	}
	wantError(t, fl.rigs[0].try(t.Context(), layer(0)), tiered.ErrDeviceLost, "sim:0")
	well := fl.rigs[1]
	passAll(t, 2, well)
	noError(t, errors.Join(fl.model.Pin(t.Context(), layer(0)), fl.model.Unload(t.Context()), fl.SetRAM(t.Context(), 2*ampleRAM)))
	var err error
	well.model, err = fl.Load(t.Context(), f.path)
	noError(t, err)
	passAll(t, 2, well)
	if health, _ := well.store.Health(); health != stats.Healthy || well.store.Stats().FallbackDispatches > 0 {
		t.Errorf("the other device is %s, with %v", health, well.store.Stats())
	}
}

func TestAModelChangesOnAllItsDevicesOrNone(t *testing.T) {
	ctx := t.Context()
	fl := newFleet(t, evenLayers(t, 4, unit), tiered.Options{VRAM: 4 * unit, RAM: ampleRAM}, sims(t, 2)...)
	l := fl.rigs[1].acquire(layer(0))
	wantError(t, fl.model.Unload(ctx), tiered.ErrLeased)
	fl.rigs[0].pass()
	noError(t, l.Release())

	noError(t, fl.rigs[1].store.SetVRAM(ctx, 2*unit))
	wantError(t, fl.model.Pin(ctx), tiered.ErrTooLarge)
	if s := fl.Stats(); s.VRAMPinned != 0 || s.VRAMBudget != 6*unit {
		t.Errorf("after a pin that one device refused: %v", s)
	}
	noError(t, fl.model.Pin(ctx, layer(3)))
	status := fl.Status()
	if g := status.Models[0].Groups[3]; status.Device != "sim:0,sim:1" || g.VRAMBytes != 2*unit || !g.Pinned || status.Devices[1].Stats.VRAMPinned != unit {
		t.Errorf("got %+v", status)
	}
}

func TestNamingDevices(t *testing.T) {
	s, err := tiered.Open(tiered.Options{Device: "sim:1, sim:0,sim:1", VRAM: 4 * unit, RAM: ampleRAM})
	noError(t, err)
	defer func() { noError(t, s.Close()) }()
	if got := s.Devices(); !slices.Equal(got, []string{"sim:1", "sim:0", "sim:1#2"}) {
		t.Errorf("got %v", got)
	}
	_, err = s.On("sim:2")
	wantError(t, err, tiered.ErrNoDevice, "sim:2", "sim:1,sim:0,sim:1#2")
	view, err := s.On("sim:0")
	noError(t, err)
	m, err := view.Load(t.Context(), evenLayers(t, 1, unit).path)
	noError(t, err)
	_, err = s.Consumer(0).Acquire(t.Context(), m, layer(0))
	wantError(t, err, tiered.ErrArgument, "loaded for sim:0", "not for sim:1")

	for _, list := range []string{"sim,none", "sim,", "auto,sim", "all,sim"} {
		_, err := tiered.Open(tiered.Options{Device: list})
		wantError(t, err, tiered.ErrArgument, list)
	}
	_, err = tiered.OpenOn(tiered.Options{}, newSim(t, vram.SimOptions{}), newSim(t, vram.SimOptions{Granule: 2 << 20}))
	wantError(t, err, tiered.ErrArgument, "not of a kind")
}

func TestAClientGetsTheDeviceThatItAsksFor(t *testing.T) {
	for _, list := range []string{"sim:0,sim:1", "cuda:0,cuda:0"} {
		t.Run(list, func(t *testing.T) {
			ctx, socket, f := t.Context(), shortSocket(t), evenLayers(t, 4, 2<<20)
			server, err := tiered.Open(tiered.Options{Device: list, VRAM: 32 << 20, RAM: 32 << 20, Socket: socket})
			if errors.Is(err, tiered.ErrNoDevice) {
				t.Skip(err)
			}
			noError(t, err)
			t.Cleanup(func() { noError(t, server.Close()) })
			_, err = tiered.ConnectTo(ctx, socket, "sim:7")
			wantError(t, err, tiered.ErrNoDevice, "sim:7", server.Devices()[1])

			for i, name := range slices.Backward(server.Devices()) {
				client, err := tiered.ConnectTo(ctx, socket, name)
				noError(t, err)
				t.Cleanup(func() { noError(t, client.Close()) })
				m, err := client.Load(ctx, f.path)
				noError(t, err)
				(&rig{fixture: f, t: t, dev: client.Device(), store: client, model: m}).another().pass()
				status := server.Status()
				if got := client.Stats(); got.Device != name || got.VRAMUsed != f.bytes || status.Stats.VRAMUsed != int64(2-i)*f.bytes || status.Clients[0].Device != name {
					t.Errorf("the client of %s has %v, and the server %+v", name, got, status)
				}
			}
			if s := server.Stats(); int64(s.NVMeBytes) != f.bytes || len(server.Status().Models) != 1 {
				t.Errorf("for %d bytes: %v", f.bytes, s)
			}
		})
	}
}

func TestALostDeviceFailsOnlyItsOwnClients(t *testing.T) {
	var broken atomic.Bool
	doomed := newSim(t, vram.SimOptions{Name: "sim:0", Fault: func(string) error {
		if broken.Load() {
			return vram.ErrLost
		}
		return nil
	}})
	ctx, f := t.Context(), evenLayers(t, 8, 4*unit)
	opts := tiered.Options{VRAM: 16 * unit, RAM: ampleRAM, Socket: shortSocket(t)}
	server := newFleet(t, f, opts, doomed, newSim(t, vram.SimOptions{Name: "sim:1"}))
	join := func(device string) *rig {
		store, err := tiered.ConnectTo(ctx, opts.Socket, device)
		noError(t, err)
		t.Cleanup(func() { noError(t, store.Close()) })
		m, err := store.Load(ctx, f.path)
		noError(t, err)
		return (&rig{fixture: f, t: t, dev: store.Device(), store: store, model: m}).another()
	}
	ill, well := join("sim:0"), join("sim:1")
	passAll(t, 2, ill, well)
	broken.Store(true)
	_, cause := server.Health()
	wantError(t, cause, tiered.ErrDeviceLost)

	wantError(t, ill.try(ctx, layer(0)), tiered.ErrDeviceLost, "sim:0")
	_, err := tiered.ConnectTo(ctx, opts.Socket, "sim:0")
	wantError(t, err, tiered.ErrDeviceLost, "sim:0")
	passAll(t, 2, well, join("sim:1"))
}
