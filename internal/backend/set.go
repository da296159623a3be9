package backend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Set is one or more devices, acted on as one. A lost device is passed over while any other works.
type Set []Backend

// Find returns the index of the named device. No name means the first.
func (s Set) Find(name string) (int, error) {
	if name == "cuda" {
		name = "cuda:0"
	}
	if i := slices.IndexFunc(s, func(b Backend) bool { return b.Name() == name || name == "" || name == "auto" }); i >= 0 {
		return i, nil
	}
	return 0, fmt.Errorf("%s: %w: the store has %s", errs.Quote(name), vram.ErrNoDevice, s)
}

func (s Set) String() string {
	names := make([]string, len(s))
	for i, b := range s {
		names[i] = b.Name()
	}
	return strings.Join(names, ",")
}

// Err returns the first cause once none can serve.
func (s Set) Err() (first error) {
	for _, b := range s {
		err := b.Err()
		if err == nil {
			return nil
		}
		first = cmp.Or(first, err)
	}
	return first
}

// SetVRAM gives each device the budget.
func (s Set) SetVRAM(ctx context.Context, budget int64) error {
	return Each(s, func(b Backend) error { return b.SetVRAM(ctx, budget) })
}

// SetRAM changes the budget that they share.
func (s Set) SetRAM(ctx context.Context, budget int64) error {
	return s[max(slices.IndexFunc(s, func(b Backend) bool { return b.Err() == nil }), 0)].SetRAM(ctx, budget)
}

// Health probes each device.
func (s Set) Health() (health stats.Health, cause error) {
	for i, b := range s {
		r := b.Device().Health()
		if cause = cmp.Or(cause, r.Cause); i > 0 && r.Health != health {
			r.Health = stats.Degraded
		}
		health = r.Health
	}
	return health, cause
}

// Stats returns the sum of their figures.
func (s Set) Stats() stats.Snapshot {
	all := make([]stats.Snapshot, len(s))
	for i, b := range s {
		all[i] = b.Stats()
	}
	return stats.Sum(all[0], all[1:]...)
}

// ResetStats starts a new window on each.
func (s Set) ResetStats() {
	for _, b := range s {
		b.ResetStats()
	}
}

// Status returns the sum of their statuses, and each beside it if there are several.
func (s Set) Status() Status {
	if len(s) == 1 {
		return s[0].Status()
	}
	sum, places := Status{Models: []ModelStatus{}}, map[string]int{}
	var snapshots []stats.Snapshot
	for _, b := range s {
		one := b.Status()
		snapshots = append(snapshots, one.Stats)
		sum.Devices = append(sum.Devices, DeviceStatus{one.Device, one.DeviceModel, one.Stats, one.Models})
		for _, client := range one.Clients {
			client.Device = one.Device
			sum.Clients = append(sum.Clients, client)
		}
		for _, m := range one.Models {
			if i, seen := places[m.Name]; seen {
				sum.Models[i] = sum.Models[i].Plus(m)
			} else {
				places[m.Name], sum.Models = len(sum.Models), append(sum.Models, m)
			}
		}
	}
	sum.Device, sum.DeviceModel, sum.Stats = s.String(), sum.Devices[0].DeviceModel, stats.Sum(snapshots[0], snapshots[1:]...)
	return sum
}

// Each runs do for each device's part at once, so that what they all want is read once.
// That a device is lost is an error only if all of them are.
func Each[T any](parts []T, do func(T) error) error {
	if len(parts) == 1 {
		return do(parts[0])
	}
	outcomes := make([]error, len(parts))
	var running sync.WaitGroup
	for i, part := range parts {
		running.Go(func() { outcomes[i] = do(part) })
	}
	running.Wait()
	if live := slices.DeleteFunc(slices.Clone(outcomes), func(err error) bool { return errors.Is(err, vram.ErrLost) }); len(live) > 0 {
		outcomes = live
	}
	return cmp.Or(outcomes...)
}
