package bench

import (
	"path/filepath"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func TestRegroupCoversEachRowOnce(t *testing.T) {
	const rowBytes = 8192
	groups := regroup([]tiered.TensorInfo{
		{Name: "up", Shape: []int64{14336, 4096}, Bytes: 14336 * 8192},
		{Name: "norm", Shape: []int64{4096}, Bytes: 8192},
		{Name: "k", Shape: []int64{1024, 4096}, Bytes: 1024 * 8192},
	}, smallGroup)
	var next int64
	for _, g := range groups {
		if run := g.Parts[0].Slice; run != nil {
			if bytes := (run.Stop - run.Start) * rowBytes; run.Start != next || bytes > smallGroup || bytes < smallGroup*3/4 {
				t.Errorf("after row %d comes %+v, of %d bytes", next, run, bytes)
			}
			next = run.Stop
		}
	}
	if next != 14336 || len(groups) != 4 || len(groups[2].Parts) != 2 {
		t.Errorf("got %+v", groups)
	}
}

func TestSmallGroupsAreMeasuredAgainstTheLink(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "m")
	if err := (synth.Llama{Layers: 6, Hidden: 256, Intermediate: 1024, Heads: 4, KVHeads: 4, Vocabulary: 256}).Write(dir); err != nil {
		t.Fatal(err)
	}
	dev, err := vram.Open("sim")
	if err != nil {
		t.Fatal(err)
	}
	defer dev.Close()
	report, err := Run(t.Context(), Options{Device: dev, Path: dir, Rounds: 1, Only: []string{"small"}})
	if err != nil {
		t.Fatal(err)
	}
	if r := report.Results; len(r) != 1 || r[0].Against != onePinnedCopy || r[0].Ratio <= 0 {
		t.Errorf("got %+v", r)
	}
}
