package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

// defineSocket adds --socket. Left empty, it stands for [tiered.DefaultSocket].
func defineSocket(cmd *cobra.Command, dst *string) {
	cmd.Flags().StringVar(dst, "socket", "", "the store's control socket, a `FILE` (default $TIERSTORE_SOCKET, else in the runtime folder)")
}

// client is a connection to a running store.
type client struct{ *control.Client }

func dial(ctx context.Context, socket string) (*client, error) {
	c, err := control.Dialer{Versions: wire.Versions}.Dial(ctx, cmp.Or(socket, tiered.DefaultSocket()))
	if errors.Is(err, control.ErrNoServer) {
		return nil, fmt.Errorf("%w; start one with 'tierctl serve', or name another store's socket with --socket", err)
	}
	if err != nil {
		return nil, err
	}
	return &client{c}, nil
}

func (c *client) status(ctx context.Context) (status tiered.Status, err error) {
	err = c.Call(ctx, wire.Status, nil, &status)
	return status, err
}

func (c *client) stats(ctx context.Context) (snapshot stats.Snapshot, err error) {
	err = c.Call(ctx, wire.Stats, nil, &snapshot)
	return snapshot, err
}
