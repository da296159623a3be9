package replay

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/prefetch"
)

// experts declares those of a layer of the model m, the last first.
func experts(layer, count int, bytes int64) (text string) {
	for e := count - 1; e >= 0; e-- {
		text += fmt.Sprintf(`{"group": "m/%d.experts.%d", "bytes": %d}`+"\n", layer, e, bytes)
	}
	return text
}

func choose(layer int, chosen ...int) string {
	var names []string
	for _, e := range chosen {
		names = append(names, fmt.Sprintf(`"m/%d.experts.%d"`, layer, e))
	}
	return `{"acquire": [` + strings.Join(names, ", ") + "]}\n"
}

func TestDeviceRunsTheSlotsOfATable(t *testing.T) {
	const layers, each, slots, passes = 3, 16, 14, 50
	twin := prefetch.NewSlots(prefetch.SlotShape{Layers: layers, Experts: each, Slots: slots})
	random, misses := rand.New(rand.NewPCG(1, 1)), 0
	steps := []string{experts(0, each, 7), experts(1, each, 7), experts(2, each, 7), "a"}
	for call := range passes * layers {
		chosen, wanted := []int{random.IntN(4), 4 + random.IntN(each-4)}, make([]bool, each)
		wanted[chosen[0]], wanted[chosen[1]] = true, true
		misses += len(twin.Choose(call%layers, wanted, true))
		steps = append(steps, choose(layers-1-call%layers, chosen...)) // not in the order of their names
	}
	got, err := run(script(steps...), 10+7*slots)
	rate := float64(2*passes*layers-misses) / (2*passes*layers + 1)
	if want := (Result{HitRate: rate, ResidentRate: rate, UploadedBytes: int64(10 + 7*misses)}); err != nil || got.Device != (DeviceResult{Result: want}) {
		t.Errorf("got %+v, %v; want %+v", got.Device, err, want)
	}
}

func TestDeviceUploads(t *testing.T) {
	four, all := experts(0, 4, 1), choose(0, 0, 1, 2, 3)
	for name, c := range map[string]struct {
		steps        []string
		budget, want int64
	}{
		"dense groups stay":            {[]string{four, "a", "b", choose(0, 1), "a", "b"}, 22, 21},
		"all fit":                      {[]string{four, "a", all, all}, 14, 14},
		"waves move each once":         {[]string{four, "a", all}, 12, 14},
		"an acquire of two layers":     {[]string{four, experts(1, 4, 1), `{"acquire": ["m/1.experts.0", "m/a", "m/0.experts.0"]}`, choose(1, 0)}, 12, 12},
		"sizes have their own slots":   {[]string{four, experts(1, 4, 5), all, choose(1, 0, 1, 2, 3), all, choose(1, 0, 1, 2, 3)}, 24, 24},
		"a short layer shares slots":   {[]string{four, experts(1, 3, 1), choose(0, 0), choose(1, 0), choose(0, 0), choose(1, 0)}, 2, 2},
		"a sleep empties the slots":    {[]string{four, "a", all, `{"sleep": "m"}`, `{"wake": "m"}`, choose(0, 1)}, 14, 25},
		"only dense groups are pinned": {[]string{four, `{"pin": ["m/a", "m/0.experts.0"]}`, choose(0, 1)}, 14, 11},
		"an unload frees the room":     {[]string{four, "a", all, `{"unload": "m"}`, script(four, "a", all, all)}, 14, 28},
	} {
		p, err := run(script(c.steps...), c.budget)
		if err != nil || p.Device.UploadedBytes != c.want || p.Device.Fallback != "" {
			t.Errorf("%s: got %+v, %v; want %d bytes", name, p.Device, err, c.want)
		}
	}
}

func TestDeviceFallsBackToLeases(t *testing.T) {
	for why, steps := range map[string][]string{
		"acquires no experts": {experts(0, 2, 1), "a", "b", "a"},
		"need 22B":            {experts(0, 4, 1), "a", "b", choose(0, 1)},
		"differ in size":      {experts(0, 2, 1), `{"group": "m/0.experts.2", "bytes": 2}`, choose(0, 1)},
		"has no bytes":        {experts(0, 2, 0), choose(0, 1)},
		"at most 1024":        {experts(0, maxSide+1, 1), choose(0, 1)},
	} {
		p, err := run(script(steps...), 21)
		if err != nil || p.Device.Result != p.Default || !strings.Contains(p.Device.Fallback, why) {
			t.Errorf("got %+v, %v; want %q", p, err, why)
		}
		var plain map[string]Result // as a reader that knows nothing of tables has it
		if text, _ := json.Marshal(p); json.Unmarshal(text, &plain) != nil || plain["device"] != p.Default {
			t.Errorf("%s: got %s", why, text)
		}
	}
}

func TestChartDrawsDeviceWhereATableServes(t *testing.T) {
	leases := Policies{Device: DeviceResult{Fallback: "why"}}
	points := []Point{{1, leases}, {2, leases}, {Budget: 3}, {Budget: 4}}
	for n, want := range map[int][]int{2: {2, 2, 2, 2}, 4: {4, 4, 4, 4, 2}} {
		var got []int
		for _, line := range strings.Split(string(Chart{Points: points[:n]}.SVG()), "<polyline")[1:] {
			got = append(got, strings.Count(line[:strings.IndexByte(line, '>')], ","))
		}
		if !slices.Equal(got, want) {
			t.Errorf("the lines have %v points, want %v", got, want)
		}
	}
}
