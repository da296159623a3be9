package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

// modelCommands change where a running store keeps a model.
func modelCommands(con *console) []*cobra.Command {
	onTarget := func(method string, cmd *cobra.Command) *cobra.Command {
		return onStore(cmd, func(ctx context.Context, c *client, args []string) error {
			return c.changeModel(ctx, con, method, wire.Target{Model: args[0], Groups: args[1:]})
		})
	}
	return []*cobra.Command{
		loadCommand(con), unloadCommand(con), sleepCommand(con),
		onTarget(wire.Wake, &cobra.Command{
			Use: "wake MODEL", Args: oneModel, Short: "Bring a sleeping model back to the top tier, as far as it fits",
		}),
		onTarget(wire.Warm, &cobra.Command{
			Use: "warm MODEL [GROUP...]", Args: modelAndGroups, Short: "Bring a model or groups to the top tier ahead of use",
		}),
		onTarget(wire.Pin, &cobra.Command{
			Use: "pin MODEL [GROUP...]", Args: modelAndGroups, Short: "Keep a model or groups in the top tier",
		}),
		onTarget(wire.Unpin, &cobra.Command{
			Use: "unpin MODEL [GROUP...]", Args: modelAndGroups, Short: "Let a model or groups be evicted again",
		}),
	}
}

func loadCommand(con *console) *cobra.Command {
	var params wire.LoadParams
	cmd := &cobra.Command{Use: "load PATH", Args: onePath, Short: "Add a checkpoint to a running store; warm moves its weights"}
	cmd.Flags().StringVar(&params.Name, "name", "", "the model's `NAME` in the store (default from the path)")
	cmd.Flags().IntVar(&params.Priority, "priority", 0, "weights of a lower priority are evicted first")
	return onStore(cmd, func(ctx context.Context, c *client, args []string) (err error) {
		if params.Path = args[0]; !origin.IsURL(args[0]) {
			if _, err := os.Stat(args[0]); errors.Is(err, fs.ErrNotExist) && checkpoint.IsHubID(args[0]) {
				return fmt.Errorf("%w; for the model on the hub, write hf://%s", err, args[0]) // the store would see only the absolute path
			}
			if params.Path, err = filepath.Abs(args[0]); err != nil {
				return err
			}
		}
		return c.changeModel(ctx, con, wire.Load, params)
	})
}

func unloadCommand(con *console) *cobra.Command {
	cmd := &cobra.Command{Use: "unload MODEL", Args: oneModel, Short: "Take a model out of a running store, and free its memory"}
	return onStore(cmd, func(ctx context.Context, c *client, args []string) error {
		if err := c.Call(ctx, wire.Unload, wire.Target{Model: args[0]}, nil); err != nil {
			return err
		}
		return con.print(unloadedReport{args[0]})
	})
}

func sleepCommand(con *console) *cobra.Command {
	to := stats.RAM
	cmd := &cobra.Command{Use: "sleep MODEL", Args: oneModel, Short: "Move a model down to RAM or the disk, and free its VRAM"}
	define(cmd, &to, parseSleepTier, "to TIER", "ram or nvme (default ram)", "ram", "nvme")
	return onStore(cmd, func(ctx context.Context, c *client, args []string) error {
		if s, err := c.stats(ctx); err == nil && s.Device == "none" && to == stats.RAM {
			con.warn("on the device none, RAM is the top tier; only --to nvme frees memory")
		}
		return c.changeModel(ctx, con, wire.Sleep, wire.SleepParams{Model: args[0], To: to})
	})
}

func parseSleepTier(text string) (stats.Tier, error) {
	switch text {
	case "ram":
		return stats.RAM, nil
	case "nvme", "disk":
		return stats.NVMe, nil
	}
	return 0, errors.New("use ram or nvme")
}

func modelAndGroups(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return fmt.Errorf("%s takes a MODEL, by the name that 'tierctl ls' shows", cmd.Name())
	}
	return nil
}

func oneModel(cmd *cobra.Command, args []string) error {
	if len(args) > 1 {
		return fmt.Errorf("%s takes one MODEL, but got %d", cmd.Name(), len(args))
	}
	return modelAndGroups(cmd, args)
}

func (c *client) changeModel(ctx context.Context, con *console, method string, params any) error {
	var r modelReport
	if err := c.Call(ctx, method, params, &r.ModelStatus); err != nil {
		return err
	}
	// The change is made, so the sums will do if the store says no more.
	if devices, err := c.devices(ctx); err == nil && len(devices) > 1 && !con.json {
		if status, err := c.status(ctx); err == nil {
			status.Models = []tiered.ModelStatus{r.ModelStatus}
			r.placements = placements(status)
		}
	}
	return con.print(r)
}

type modelReport struct {
	tiered.ModelStatus
	placements []tiered.ModelStatus // on each of several devices
}

func (r modelReport) render(p *page) {
	if len(r.placements) == 0 {
		r.placements = []tiered.ModelStatus{r.ModelStatus}
	}
	for _, m := range r.placements {
		cells := placeCells(m.Bytes, m.VRAMBytes, m.RAMBytes)
		line := fmt.Sprintf("%s, %s: %s in VRAM, %s in RAM, %s on disk; %s", m.Name, cells[0], cells[1], cells[2], cells[3], modelState(m))
		p.linef("%s", strings.TrimSuffix(line, "; "))
	}
}

type unloadedReport struct {
	Name string `json:"unloaded"`
}

func (r unloadedReport) render(p *page) { p.linef("Unloaded %s.", r.Name) }
