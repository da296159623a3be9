package kernel

import (
	"bytes"
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/codec/codectest"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// TestDecodersAgree holds each device's decoder, and on a GPU both its builds, to the codec's cases.
func TestDecodersAgree(t *testing.T) {
	for _, name := range []string{"sim", "none", "cuda:0", "cuda:0 from PTX"} {
		t.Run(name, func(t *testing.T) {
			if name == "cuda:0 from PTX" {
				name = "cuda:0"
				t.Setenv("TIERSTORE_NVRTC", "off")
			}
			check := func(err error) {
				t.Helper()
				if err != nil {
					t.Fatal(err)
				}
			}
			dev, err := vram.Open(name)
			if errors.Is(err, vram.ErrNoDevice) {
				t.Skip(err)
			}
			check(err)
			defer func() { check(dev.Close()) }()
			counters := stats.New(nil)
			d, err := OpenParcels(t.Context(), dev, nvme.NewCache(nvme.CacheOptions{Dir: t.TempDir()}, counters), counters)
			check(err)
			defer func() { check(d.Close()) }()
			if d.gpu != nil {
				t.Log(d.gpu.Origin)
			}
			for _, c := range codectest.Cases() {
				got, err := decodeOn(dev, d, c)
				check(err)
				if !bytes.Equal(got, c.Want) {
					t.Errorf("%s came out wrong", c.Name)
				}
			}
		})
	}
}

func decodeOn(dev vram.Device, d *Parcels, c codectest.Case) (got []byte, err error) {
	host, err := unix.Mmap(-1, 0, len(c.Parcel)+len(c.Want)+1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, unix.Munmap(host)) }()
	parcel, out := host[:len(c.Parcel)], host[len(c.Parcel):][:len(c.Want)]
	copy(parcel, c.Parcel)
	copy(out, bytes.Repeat([]byte{codectest.Untouched}, len(out)))
	var on [2]*vram.Buffer
	for i, mem := range [][]byte{parcel, out} {
		if on[i], err = vram.Alloc(dev, int64(len(mem))); err != nil {
			return nil, err
		}
		defer func() { err = errors.Join(err, on[i].Free()) }()
		if err := dev.Upload(0, on[i].Ptr, mem); err != nil {
			return nil, err
		}
	}
	err = errors.Join(d.Decode(0, on[1].Ptr, on[0].Ptr, int64(len(parcel)), c.Pieces, 0), dev.Download(0, out, on[1].Ptr), dev.Sync(0))
	return bytes.Clone(out), err
}
