package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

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

// devices returns the store's names for its devices.
func (c *client) devices(ctx context.Context) ([]string, error) {
	s, err := c.stats(ctx)
	return strings.Split(s.Device, ","), err
}

// pause waits for d, unless ctx or the connection ends first.
func (c *client) pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-c.Context().Done():
		return context.Cause(c.Context())
	}
}

// onStore makes cmd a command on a running store, which it finds by --socket.
func onStore(cmd *cobra.Command, run func(ctx context.Context, c *client, args []string) error) *cobra.Command {
	var socket string
	defineSocket(cmd, &socket)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		c, err := dial(cmd.Context(), socket)
		if err != nil {
			return err
		}
		defer c.Close()
		return run(cmd.Context(), c, args)
	}
	return cmd
}
