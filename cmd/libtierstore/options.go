package main

import (
	"encoding/json"
	"errors"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/sysinfo"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

type storeOptions struct {
	budgets
	Device    string `json:"device"`
	CacheDir  string `json:"cache_dir"`
	CacheSize amount `json:"cache_size"`
	Pack      bool   `json:"pack"`
	Reads     string `json:"reads"`
	Trace     string `json:"trace"`
	Socket    socket `json:"socket"`
}

var readModes = map[string]nvme.Mode{"": nvme.Auto, "nomap": nvme.NoMap, "auto": nvme.Auto, "buffered": nvme.Buffered}

// tiered leaves out the trace, and a VRAM budget that is a share of the device.
func (o *storeOptions) tiered() (tiered.Options, error) {
	reads, ok := readModes[o.Reads]
	if !ok {
		return tiered.Options{}, badArgument(`reads is %q; use "nomap", "auto" or "buffered"`, o.Reads)
	}
	if o.CacheSize.Percent > 0 {
		return tiered.Options{}, badArgument(`cache_size cannot be a percentage; give a size such as "100GiB"`)
	}
	ram, err := o.ram()
	return tiered.Options{
		Device: o.Device, VRAM: o.VRAM.Bytes, RAM: ram, Reads: reads, Socket: string(o.Socket),
		Pack: o.Pack, CacheDir: o.CacheDir, CacheSize: o.CacheSize.Bytes,
	}, err
}

// socket is a path, or true for the default one.
type socket string

func (s *socket) UnmarshalJSON(data []byte) error {
	switch text := string(data); {
	case text == "true":
		*s = socket(tiered.DefaultSocket())
	case text != "false" && json.Unmarshal(data, (*string)(s)) != nil:
		return errors.New("socket is a path, or true for the default one")
	}
	return nil
}

type budgets struct {
	VRAM amount `json:"vram"`
	RAM  amount `json:"ram"`
}

func (b *budgets) vram(dev vram.Device) (int64, error) {
	return size.Size(b.VRAM).Budget(func() (int64, error) {
		_, total, err := dev.Memory()
		return total, err
	})
}

func (b *budgets) ram() (int64, error) {
	return size.Size(b.RAM).Budget(func() (int64, error) {
		mem, err := sysinfo.Memory()
		return mem.Total, err
	})
}

// amount is a number of bytes, or a string such as "8GiB" or "50%". Zero means that none was given.
type amount size.Size

func (a *amount) UnmarshalJSON(data []byte) error {
	text := string(data)
	if text == "null" {
		return nil
	}
	if data[0] == '"' {
		if err := json.Unmarshal(data, &text); err != nil {
			return err
		}
	}
	parsed, err := size.Parse(text)
	if err == nil && parsed == (size.Size{}) {
		return errors.New("a size of zero holds nothing; leave it out for the default")
	}
	*a = amount(parsed)
	return err
}

type loadOptions struct {
	Name     string   `json:"name"`
	Priority int      `json:"priority"`
	With     []string `json:"with"`
	Alone    bool     `json:"alone"`
	Groups   []struct {
		Name   string `json:"name"`
		Expert bool   `json:"expert"`
		Parts  []struct {
			Tensor string        `json:"tensor"`
			Slice  *tiered.Slice `json:"slice"`
		} `json:"parts"`
	} `json:"groups"`
}

func (o *loadOptions) tiered() tiered.LoadOptions {
	opts := tiered.LoadOptions{Name: o.Name, Priority: o.Priority, With: o.With, Alone: o.Alone}
	for _, g := range o.Groups {
		parts := make([]tiered.Part, len(g.Parts))
		for i, p := range g.Parts {
			parts[i] = tiered.Part(p)
		}
		opts.Groups = append(opts.Groups, tiered.Group{Name: g.Name, Parts: parts, Expert: g.Expert})
	}
	return opts
}
