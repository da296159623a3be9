package probe

import (
	"context"
	"errors"

	"github.com/tierstore/tierstore/vram"
)

// LinkSpeed returns the bytes a second of a device's link, in well under a
// second on a real one. It takes up to 128 MiB of the device and of RAM meanwhile.
func LinkSpeed(dev vram.Device) (float64, error) {
	const least, most, seconds = 1 << 20, 128 << 20, 0.05
	rough, err := bestCopy(dev, least)
	if err != nil || rough*seconds <= least {
		return rough, err
	}
	return bestCopy(dev, int64(min(rough*seconds, most))/least*least)
}

func bestCopy(dev vram.Device, size int64) (best float64, err error) {
	link, err := NewLink(dev, size)
	if err != nil {
		return 0, err
	}
	for i := 0; i < 3 && err == nil; i++ {
		var speed float64
		speed, err = link.Speed()
		best = max(best, speed)
	}
	return best, errors.Join(err, link.Close())
}

// DiskSpeed returns the bytes a second of direct reads of the files, made as a
// store makes them. It reads for about a second.
func DiskSpeed(ctx context.Context, paths []string) (float64, error) {
	const sample = 32 << 20
	disk := Disks()[0]
	rough, err := disk.Speed(ctx, paths, sample)
	if err != nil || rough <= sample {
		return rough, err
	}
	return disk.Speed(ctx, paths, int64(rough))
}
