package settings

import (
	"testing"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/sysinfo"
	"github.com/tierstore/tierstore/vram"
)

func TestResolve(t *testing.T) {
	t.Setenv("HOME", "/home/ada")
	t.Setenv("TIERSTORE_CACHE_DIR", "~/cache")
	dev, err := vram.NewSim(vram.SimOptions{Memory: 1 << 30})
	if err != nil {
		t.Fatal(err)
	}
	defer dev.Close()
	mem, err := sysinfo.Memory()
	if err != nil {
		t.Fatal(err)
	}
	written := Written{
		VRAM: size.Size{Percent: 25}, RAM: size.Size{Percent: 50}, CacheSize: size.Size{Bytes: 7},
		Socket: "~/s.sock", Trace: "~/t.jsonl",
	}
	want := Resolved{
		VRAM: 1 << 28, RAM: mem.Total / 2, CacheSize: 7,
		CacheDir: "/home/ada/cache", Socket: "/home/ada/s.sock", Trace: "/home/ada/t.jsonl",
	}
	if got, err := written.Resolve(dev); got != want || err != nil {
		t.Errorf("got %+v (%v), want %+v", got, err, want)
	}
	written.CacheDir, want.CacheDir, want.VRAM = "~", "/home/ada", 0
	if got, err := written.Resolve(nil); got != want || err != nil {
		t.Errorf("without a device: got %+v (%v), want %+v", got, err, want)
	}
}
