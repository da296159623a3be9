package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
)

func budgetCommand(con *console) *cobra.Command {
	var (
		params wire.BudgetParams
		chosen []string
	)
	cmd := &cobra.Command{
		Use:     "budget",
		Short:   "Show or change a running store's budgets",
		Example: "  tierctl budget --vram 50% --ram 48GiB",
		Args:    noArgs,
	}
	// Only the store knows what a percentage is of.
	asText := func(text string) (string, error) {
		_, err := settings.ParseBudget(text)
		return text, err
	}
	define(cmd, &params.VRAM, asText, "vram SIZE", "each device's new VRAM budget, such as 20GiB, or 50% of the device")
	define(cmd, &params.RAM, asText, "ram SIZE", "the new RAM budget, such as 48GiB, or 50% of the store's tightest limit")
	define(cmd, &chosen, parseLabels, "device NAME", "the device, or list of them, whose VRAM budget changes (default all)")
	return onStore(cmd, func(ctx context.Context, c *client, _ []string) error {
		r, err := c.budget(ctx, params, chosen)
		if err != nil {
			return err
		}
		con.warn(r.Warnings...)
		return con.print(r)
	})
}

func (c *client) budget(ctx context.Context, params wire.BudgetParams, chosen []string) (r budgetReport, err error) {
	if len(chosen) == 0 {
		err = c.Call(ctx, wire.Budget, params, &r)
		return r, err
	}
	// The names are checked here so that a wrong one changes nothing, also in an older store, which knows of no choice.
	devices, err := c.devices(ctx)
	if err != nil {
		return r, err
	}
	for _, device := range chosen {
		if !slices.Contains(devices, device) {
			return r, fmt.Errorf("the store has no device %s; it has %s", device, strings.Join(devices, ","))
		}
	}
	for _, device := range chosen {
		params.Device, r = device, budgetReport{}
		if err := c.Call(ctx, wire.Budget, params, &r); err != nil {
			return r, err
		}
	}
	return r, nil
}

type budgetReport wire.Budgets

func (r budgetReport) render(p *page) {
	p.linef("Device   %s", r.Device)
	renderBudgets(p, r.Device, r.VRAMUsed, r.VRAMBudget, r.RAMUsed, r.RAMBudget)
	if len(r.Devices) > 0 {
		rows := [][]string{{"DEVICE", "USED", "BUDGET"}}
		for _, d := range r.Devices {
			rows = append(rows, []string{d.Device, size.Format(d.VRAMUsed), size.Format(d.VRAMBudget)})
		}
		p.table("lrr", rows)
	}
}
