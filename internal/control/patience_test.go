package control

import (
	"context"
	"log/slog"
	"testing"
	"time"
)

type lines chan string

func (l lines) Write(p []byte) (int, error) {
	l <- string(p)
	return len(p), nil
}

// stopping serves until the notice "stop", which holds up its reader as SIGSTOP would.
func stopping(t *testing.T) (c *Client, logged lines) {
	resume := make(chan struct{})
	path := serve(t, Service{Notices: map[string]func(*Session, *Message) error{
		"stop": func(*Session, *Message) error { <-resume; return nil }, //nolint:unparam // a notice's signature
	}})
	t.Cleanup(func() { close(resume) })
	logged = make(lines, 8)
	c = connect(t, path, Dialer{Logger: slog.New(slog.NewTextHandler(logged, nil))})
	c.dialer.Limits.Stall = 40 * time.Millisecond
	noError(t, c.Notify("stop", nil))
	return c, logged
}

func TestAPromptCallGivesUpOnAStoppedServer(t *testing.T) {
	c, _ := stopping(t)
	wantError(t, c.CallPromptly(t.Context(), "echo", "hello", nil), ErrSilent, c.path)
}

func TestALongCallSaysThatItsServerHasStopped(t *testing.T) {
	c, logged := stopping(t)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	said := make(chan string, 1)
	go func() {
		defer cancel()
		select {
		case line := <-logged:
			said <- line
		case <-ctx.Done():
			said <- ""
		}
	}()
	wantError(t, c.Call(ctx, "echo", "hello", nil), context.Canceled, "")
	wantError(t, &Error{Message: <-said}, nil, "call=echo")
}
