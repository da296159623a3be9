package forecast

import (
	"context"
	"slices"

	"github.com/tierstore/tierstore/internal/ramplan"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/ramcache"
)

// cacheShare returns the RAM left to the cache by the plan and the staging ring, as a store divides it.
func (d *dryStore) cacheShare() int64 {
	if d.models[0].device.Integrated {
		return 0
	}
	_, cache := ramplan.ClaimsOf(d.policy, d.scenario.RAM).Shares()
	return cache
}

// cacheMissRate estimates how often the disk is read for a block that the plan leaves to the cache.
// Blocks that were evicted only while the store was learning count too, since they linger there.
func (d *dryStore) cacheMissRate() float64 {
	var offered int64
	for _, b := range slices.Concat(d.blocks...) {
		home, placed := b.policy.Home(), b.placed()
		if home != prefetch.RAM && home != prefetch.Disk && (b.evicted || placed.Expert) {
			offered += ramcache.Cost(b.model.travelling(b.index, placed.Extents.Len()))
		}
	}
	return max(1-float64(d.cacheShare())/float64(max(offered, 1)), 0)
}

// QuietRAM returns about the least RAM budget at which steady passes read
// nothing from disk, given the rest of the scenario. It returns zero if RAM makes
// no difference: nothing streams, or the GPU's memory is RAM already.
func (ms Models) QuietRAM(ctx context.Context, s Scenario) (int64, error) {
	device, resident := ms[0].device, ms.ResidentBudget()
	switch {
	case device.Host:
		return resident, nil
	case device.Integrated || s.VRAM >= resident:
		return 0, nil
	}
	const precision = 200 // parts
	loud, quiet := int64(0), 2*resident+1<<30
	for quiet-loud > max(quiet/precision, device.Granule) {
		s.RAM = loud + (quiet-loud)/2
		f, err := ms.Forecast(ctx, s)
		switch {
		case err != nil:
			return 0, err
		case f.Read == 0:
			quiet = s.RAM
		default:
			loud = s.RAM
		}
	}
	if ms.Experts() > 0 {
		quiet += quiet / 10 // the cache also takes in dense blocks that experts pushed out for a moment
	}
	return quiet, nil
}
