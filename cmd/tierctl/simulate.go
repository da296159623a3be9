package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/replay"
	"github.com/tierstore/tierstore/internal/size"
)

type simulateFlags struct {
	vram  size.Size
	svg   string
	curve budgetRange
}

func simulateCommand(con *console) *cobra.Command {
	var f simulateFlags
	cmd := &cobra.Command{
		Use:   "simulate TRACE",
		Short: "Replay a trace through the store's policies, LRU, LFU and Belady",
		Long: `Simulate replays an access trace through the policy code of the live store, that
of an expert table ("device"), LRU, LFU and Belady's rule, and shows what each
would upload. It reads no weights and opens no device. Record a trace with
--trace; - is standard input.

Belady needs the future, so the trace is kept in memory, as integers.`,
		Example: `  tierctl simulate run.jsonl --vram 20GiB
  tierctl simulate run.jsonl --svg uploads.svg --svg-range 8GiB..24GiB`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return fmt.Errorf("simulate takes one TRACE, a file or - for standard input, but got %d", len(args))
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := f.check(args[0]); err != nil {
				return err
			}
			r, err := f.simulate(cmd.Context(), con, args[0], cmd.InOrStdin())
			if err != nil {
				return err
			}
			return con.print(r)
		},
	}
	define(cmd, &f.vram, parseTraceBudget, "vram SIZE", "the budget, as a size or a percentage of the trace's groups")
	cmd.Flags().StringVar(&f.svg, "svg", "", "draw uploads against VRAM in this `FILE`")
	define(cmd, &f.curve, parseBudgetRange, "svg-range FROM..TO", "the budgets to draw (default: the least that works, to 100%)")
	return cmd
}

func parseTraceBudget(text string) (size.Size, error) {
	s, err := size.Parse(text)
	if err == nil && s == (size.Size{}) {
		err = errors.New("a budget must be above zero")
	}
	return s, err
}

func (f *simulateFlags) check(path string) error {
	switch {
	case f.svg == "" && f.curve != (budgetRange{}):
		return usagef("--svg-range needs --svg FILE")
	case f.svg == "" && f.vram == (size.Size{}):
		return usagef("simulate needs a budget, such as --vram 20GiB or --vram 50%%, or --svg FILE for a range of them")
	case f.svg == "-":
		return usagef("--svg needs a file, since the report takes standard output")
	case sameFile(path, f.svg):
		return usagef("--svg would overwrite the trace; name another file")
	case f.svg != "":
		if err := picture.Check(f.svg); err != nil { // before a replay that may take long
			return fmt.Errorf("cannot write the picture: %w", err)
		}
	}
	return nil
}

func sameFile(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}

func (f *simulateFlags) simulate(ctx context.Context, con *console, path string, stdin io.Reader) (*simulateReport, error) {
	name := path
	if path == "-" {
		name = "standard input"
	}
	t, err := loadTrace(ctx, path, stdin)
	if errors.As(err, new(*os.PathError)) {
		return nil, fmt.Errorf("cannot read the trace: %w", err)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	con.warn(t.Warnings...)

	r := newSimulateReport(name, t)
	if f.vram != (size.Size{}) {
		points, err := t.Run(ctx, f.vram.Of(t.Bytes))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		r.Point = &points[0]
	}
	if f.svg != "" {
		return r, f.draw(ctx, con, t, r)
	}
	return r, nil
}

// loadTrace gives up when ctx ends, even while a pipe or a terminal stays silent.
func loadTrace(ctx context.Context, path string, stdin io.Reader) (*replay.Trace, error) {
	var t *replay.Trace
	done := make(chan error, 1)
	go func() {
		src := stdin
		if path != "-" {
			file, err := os.Open(path)
			if err != nil {
				done <- err
				return
			}
			defer file.Close()
			src = file
		}
		var err error
		t, err = replay.Load(src)
		done <- err
	}()
	select {
	case err := <-done:
		return t, err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}
