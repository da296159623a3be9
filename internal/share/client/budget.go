package client

import (
	"context"
	"strconv"

	"github.com/tierstore/tierstore/internal/control/wire"
)

// Scratch implements [backend.Backend].
func (c *Client) Scratch() int64 { return c.Lender.Scratch }

// Budget implements [backend.Backend]. Under a quota, it is no more than that.
func (c *Client) Budget(ctx context.Context) (int64, error) {
	var now wire.Budgets
	err := c.ask(ctx, wire.Budget, nil, &now)
	budget := now.VRAMBudget
	if c.dev.Info().Host {
		budget = now.RAMBudget
	}
	if quota := c.Lender.Quota; quota > 0 {
		budget = min(budget, quota)
	}
	return budget, err
}

// SetVRAM implements [backend.Backend].
func (c *Client) SetVRAM(ctx context.Context, budget int64) error {
	return c.setBudget(ctx, wire.BudgetParams{VRAM: strconv.FormatInt(budget, 10)})
}

// SetRAM implements [backend.Backend].
func (c *Client) SetRAM(ctx context.Context, budget int64) error {
	return c.setBudget(ctx, wire.BudgetParams{RAM: strconv.FormatInt(budget, 10)})
}

func (c *Client) setBudget(ctx context.Context, p wire.BudgetParams) error {
	if err := c.enter(); err != nil {
		return err
	}
	defer c.calls.Done()
	return c.settled(ctx, wire.Budget, p)
}
