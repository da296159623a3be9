package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/settings"
)

func budgetCommand(con *console) *cobra.Command {
	var params wire.BudgetParams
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
	define(cmd, &params.VRAM, asText, "vram SIZE", "the new VRAM budget, such as 20GiB, or 50% of the device")
	define(cmd, &params.RAM, asText, "ram SIZE", "the new RAM budget, such as 48GiB, or 50% of the store's tightest limit")
	return onStore(cmd, func(ctx context.Context, c *client, _ []string) error {
		var r budgetReport
		if err := c.Call(ctx, wire.Budget, params, &r); err != nil {
			return err
		}
		con.warn(r.Warnings...)
		return con.print(r)
	})
}

type budgetReport wire.Budgets

func (r budgetReport) render(p *page) {
	p.linef("Device   %s", r.Device)
	renderBudgets(p, r.Device, r.VRAMUsed, r.VRAMBudget, r.RAMUsed, r.RAMBudget)
}
