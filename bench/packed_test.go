package bench

import (
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/vram"
)

func TestPackedFP8IsMeasuredAgainstTheLink(t *testing.T) {
	dir := t.TempDir()
	if err := (synth.Llama{Layers: 1, Hidden: 256, Intermediate: 256, Heads: 4, KVHeads: 4, Vocabulary: 256}).Write(dir); err != nil {
		t.Fatal(err)
	}
	dev, err := vram.Open("sim")
	if err != nil {
		t.Fatal(err)
	}
	defer dev.Close()
	report, err := Run(t.Context(), Options{Device: dev, Path: dir, Rounds: 1, Only: []string{"fp8"}})
	if err != nil {
		t.Fatal(err)
	}
	speed, size := report.Results[0], report.Results[1]
	if speed.Name != "RAM tier to VRAM, packed, FP8" || speed.Against != onePinnedCopy || speed.Ratio <= 0 || size.Value <= 0 {
		t.Errorf("got %+v", report.Results)
	}
}
