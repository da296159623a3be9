package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/top"
	"github.com/tierstore/tierstore/tiered"
)

const (
	shortestTopInterval = 100 * time.Millisecond
	topPatience         = 5 * time.Second // with a store that has stopped answering
)

type topFlags struct {
	socket               string
	interval             time.Duration
	noColor, ascii, once bool
}

func topCommand(con *console) *cobra.Command {
	var f topFlags
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Watch a running store's tiers, traffic and models",
		Long: "Watch a running store's tiers, traffic and models.\n\n" +
			"Scroll with j and k, pause with p, and quit with q. Without a terminal, top prints one frame and exits.",
		Args: noArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context(), con) },
	}
	defineSocket(cmd, &f.socket)
	cmd.Flags().DurationVar(&f.interval, "interval", time.Second, "time between updates")
	cmd.Flags().BoolVar(&f.noColor, "no-color", false, "use no colour, as when NO_COLOR is set")
	cmd.Flags().BoolVar(&f.ascii, "ascii", false, "draw in ASCII, as when the locale is not UTF-8")
	cmd.Flags().BoolVar(&f.once, "once", false, "print one frame as plain text, and exit")
	return cmd
}

func (f *topFlags) run(ctx context.Context, con *console) error {
	if f.interval < shortestTopInterval {
		return usagef("--interval is %v; give %v or more", f.interval, shortestTopInterval)
	}
	status, err := f.fetch(ctx)
	if err != nil {
		return err
	}
	ascii := f.ascii || !localeIsUTF8()
	switch {
	case con.json:
		return writeJSON(con.stdout, status)
	case f.once || !isScreen(con.stdout):
		return top.Print(con.stdout, status, ascii)
	}
	screen, err := top.Open(!f.noColor && os.Getenv("NO_COLOR") == "")
	if err != nil {
		return fmt.Errorf("cannot use the terminal: %w; --once prints a frame without it", err)
	}
	defer screen.Fini()
	return top.Run(ctx, screen, status, top.Options{Fetch: f.fetch, Interval: f.interval, ASCII: ascii})
}

// fetch connects anew each time, and so finds a store that was restarted.
func (f *topFlags) fetch(ctx context.Context) (status tiered.Status, err error) {
	ctx, cancel := context.WithTimeout(ctx, topPatience)
	defer cancel()
	c, err := dial(ctx, f.socket)
	if err == nil {
		defer c.Close()
		status, err = c.status(ctx)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("no answer in %v from %s; see whether its process is stopped", topPatience, cmp.Or(f.socket, tiered.DefaultSocket()))
	}
	return status, err
}

// isScreen reports whether w is a terminal that can move its cursor.
func isScreen(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"
}

func localeIsUTF8() bool {
	locale := strings.ToLower(cmp.Or(os.Getenv("LC_ALL"), os.Getenv("LC_CTYPE"), os.Getenv("LANG")))
	return strings.Contains(locale, "utf-8") || strings.Contains(locale, "utf8")
}
