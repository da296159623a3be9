package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// The demo's layers take 16 MiB, eight of a GPU's 2 MiB steps. Each budget
// holds a third of the model, so that all three tiers have a part to serve.
const (
	demoLayers = 15
	demoBudget = 80 << 20
	demoPasses = 3
)

func demoCommand(con *console) *cobra.Command {
	var flags storeFlags
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Stream a small model through all three tiers and check every byte",
		Long: `Demo writes a 240 MiB model to a temporary folder, streams it under budgets that
together are smaller, checks every byte of every pass, and shows what each tier
served. It uses the GPU if there is one, and else the simulator.`,
		Args: noArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			dev, err := openDemoDevice(con, flags.device)
			if err != nil {
				return err
			}
			r, err := demo(cmd.Context(), con, dev)
			if err := errors.Join(err, dev.Close()); err != nil {
				return err
			}
			return con.print(r)
		},
	}
	flags.defineDevice(cmd, "auto (cuda:0 if it answers, else sim), cuda:N, sim or none (default auto)")
	return cmd
}

func openDemoDevice(con *console, name string) (vram.Device, error) {
	if name != "" && name != "auto" {
		return vram.Open(name)
	}
	dev, err := vram.Open("auto")
	switch {
	case err != nil:
		con.warn(fmt.Sprintf("using sim, since the GPU cannot be opened: %v", err))
	case !dev.Info().Host:
		return dev, nil
	default:
		con.warn(settings.DeviceWarnings(dev)...)
		if err := dev.Close(); err != nil {
			return nil, err
		}
	}
	return vram.Open("sim")
}

type demoReport struct {
	runReport
	Checked int64 `json:"checked_bytes"`
}

func demo(ctx context.Context, con *console, dev vram.Device) (r demoReport, err error) {
	dir, err := os.MkdirTemp("", "tierctl-demo-")
	if err != nil {
		return r, fmt.Errorf("making a folder for the demo model: %w; set TMPDIR to a writable one", err)
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	path := filepath.Join(dir, "demo.safetensors")
	source, err := writeDemoModel(path)
	if err != nil {
		return r, fmt.Errorf("writing the demo model: %w; set TMPDIR to a folder with 240 MiB free", err)
	}

	flags := storeFlags{ram: size.Size{Bytes: demoBudget}}
	if !dev.Info().Host {
		flags.vram = flags.ram
	}
	err = flags.withStoreOn(con, []vram.Device{dev}, func(store *tiered.Store) error {
		return withEngineOn(ctx, con, store, path, func(e *engine) (err error) {
			c := newChecker(e.info.Tensors, source)
			r.runReport, err = runPasses(ctx, con, e, demoPasses, func(w weights) error { return c.check(ctx, w) })
			if err != nil {
				return err
			}
			r.Checked = demoPasses * r.Bytes
			_, err = c.digests()
			return err
		})
	})
	return r, err
}

// writeDemoModel writes a checkpoint of noise, and returns what computes its bytes again.
func writeDemoModel(path string) (original, error) {
	var tensors []synth.Tensor
	index := make(map[string]int)
	for layer := range demoLayers {
		for _, module := range []string{"self_attn.qkv_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"} {
			name := fmt.Sprintf("model.layers.%d.%s.weight", layer, module)
			index[name] = len(tensors)
			tensors = append(tensors, synth.Tensor{Name: name, DType: "BF16", Shape: []int64{2048, 1024}})
		}
	}
	noise := synth.Noise(1)
	return func(tensor string, off int64, dst []byte) error {
		noise(index[tensor], off, dst)
		return nil
	}, synth.Write(path, tensors, noise)
}

func (r demoReport) render(p *page) {
	r.runReport.render(p)
	p.linef("")
	p.linef("Read back and checked %s, which the times include: every byte is exact.", size.Format(r.Checked))
}
