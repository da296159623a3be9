package stats

import (
	"fmt"
	"slices"
)

// Tier is a place where weights live. A greater Tier is slower, so max gives
// the slowest tier that an acquire waited for.
type Tier int

// The tiers, fastest first.
const (
	VRAM Tier = iota
	RAM
	NVMe
)

const numTiers = NVMe + 1

var tierNames = [numTiers]string{"vram", "ram", "nvme"}

func (t Tier) valid() bool { return t >= VRAM && t < numTiers }

// String returns "vram", "ram" or "nvme".
func (t Tier) String() string {
	if !t.valid() {
		return fmt.Sprintf("Tier(%d)", int(t))
	}
	return tierNames[t]
}

// MarshalText returns the tier's name.
func (t Tier) MarshalText() ([]byte, error) {
	if !t.valid() {
		return nil, fmt.Errorf("unknown tier %d: use VRAM, RAM or NVMe", int(t))
	}
	return []byte(tierNames[t]), nil
}

// UnmarshalText reads a tier's name.
func (t *Tier) UnmarshalText(text []byte) error {
	i := slices.Index(tierNames[:], string(text))
	if i < 0 {
		return fmt.Errorf("unknown tier %q: use vram, ram or nvme", text)
	}
	*t = Tier(i)
	return nil
}
