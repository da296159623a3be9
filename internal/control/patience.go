package control

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"
)

// pingMethod need not exist: a refusal shows as well as an answer that the server runs.
const pingMethod = "ping"

// CallPromptly is Call for a method that waits for nothing in the server.
// It gives up after Limits.Stall, with an [ErrSilent].
func (c *Client) CallPromptly(ctx context.Context, method string, params, result any, files ...*os.File) error {
	ctx, cancel := context.WithTimeoutCause(ctx, c.dialer.Limits.Stall, ErrSilent)
	defer cancel()
	err := c.Call(ctx, method, params, result, files...)
	if errors.Is(err, ErrSilent) {
		return fmt.Errorf("%w to %s in %v from process %d at %s; if it is stopped, continue or restart it",
			ErrSilent, method, c.dialer.Limits.Stall, c.Server.PID, c.path)
	}
	return err
}

// watch says what a slow call waits for, if the server then turns out to answer nothing at all.
func (c *Client) watch(method string) (stop func()) {
	patience := c.dialer.Limits.Stall / 4
	ctx, cancel := context.WithCancel(c.conn.ctx)
	timer := time.AfterFunc(patience, func() {
		for ctx.Err() == nil {
			ping, done := context.WithTimeout(ctx, patience)
			_, err := c.exchange(ping, frame{Call: pingMethod}, nil)
			<-ping.Done()
			done()
			if err != nil && ctx.Err() == nil {
				c.dialer.Logger.Warn("waiting for a tierstore server that does not answer; it may be stopped",
					"call", method, "pid", c.Server.PID, "socket", c.path)
				return
			}
		}
	})
	return func() {
		cancel()
		timer.Stop()
	}
}
