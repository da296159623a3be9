package main

import (
	"cmp"
	"encoding/json"
	"errors"

	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

type storeOptions struct {
	budgets
	Device     string `json:"device"`
	CacheDir   string `json:"cache_dir"`
	CacheSize  amount `json:"cache_size"`
	Pack       bool   `json:"pack"`
	Reads      string `json:"reads"`
	Trace      string `json:"trace"`
	Socket     socket `json:"socket"`
	ClientVRAM amount `json:"client_vram"`
	Metrics    string `json:"metrics"`
}

// tiered leaves out the devices, what may be a share of them, and the trace, whose path it resolves in o.
func (o *storeOptions) tiered() (tiered.Options, error) {
	reads, err := settings.ParseReads(cmp.Or(o.Reads, "auto"))
	if err != nil {
		return tiered.Options{}, badArgument("reads is %q; %w", o.Reads, err)
	}
	r, err := settings.Written{
		VRAM: size.Size(o.VRAM), RAM: size.Size(o.RAM), CacheSize: size.Size(o.CacheSize),
		CacheDir: o.CacheDir, Socket: string(o.Socket), Trace: o.Trace,
	}.Resolve(nil)
	o.Trace = r.Trace
	return tiered.Options{
		VRAM: r.VRAM, RAM: r.RAM, Reads: reads, Socket: r.Socket,
		Pack: o.Pack, CacheDir: r.CacheDir, CacheSize: r.CacheSize,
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
	r, err := settings.Written{VRAM: size.Size(b.VRAM)}.Resolve(dev)
	return r.VRAM, err
}

func (b *budgets) ram() (int64, error) {
	r, err := settings.Written{RAM: size.Size(b.RAM)}.Resolve(nil)
	return r.RAM, err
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
	parsed, err := settings.ParseBudget(text)
	*a = amount(parsed)
	return err
}

type loadOptions struct {
	Name     string      `json:"name"`
	Priority int         `json:"priority"`
	With     []string    `json:"with"`
	Alone    bool        `json:"alone"`
	Groups   definitions `json:"groups"`
}

func (o *loadOptions) tiered() tiered.LoadOptions {
	return tiered.LoadOptions{Name: o.Name, Priority: o.Priority, With: o.With, Alone: o.Alone, Groups: o.Groups.tiered()}
}

// definitions are a caller's own groups.
type definitions []struct {
	Name   string `json:"name"`
	Expert bool   `json:"expert"`
	Parts  []struct {
		Tensor string        `json:"tensor"`
		Slice  *tiered.Slice `json:"slice"`
	} `json:"parts"`
}

func (d definitions) tiered() (groups []tiered.Group) {
	for _, g := range d {
		parts := make([]tiered.Part, len(g.Parts))
		for i, p := range g.Parts {
			parts[i] = tiered.Part(p)
		}
		groups = append(groups, tiered.Group{Name: g.Name, Parts: parts, Expert: g.Expert})
	}
	return groups
}
