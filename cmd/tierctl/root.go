package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"
)

const (
	exitOK = iota
	exitFailure
	exitUsage
)

// usageError is a fault in the command line that only a running command can see.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// execute runs one command line and returns its exit status.
func execute(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	con := newConsole(stdout, stderr)
	root := rootCommand(con)
	root.SetArgs(attachInterval(args))
	root.SetOut(stdout)
	root.SetErr(stderr)

	// Cobra's errors have no type, so tell them by when they come: before the command starts.
	started := false
	root.PersistentPreRunE = func(cmd *cobra.Command, args []string) error {
		err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups(), expandPaths(cmd, args))
		started = err == nil
		return err
	}

	cmd, err := root.ExecuteContextC(ctx)
	switch {
	case err == nil:
		return exitOK
	case !started || errors.As(err, new(usageError)):
		con.notef("%s\nRun '%s --help' for usage.", strings.TrimSpace(err.Error()), cmd.CommandPath())
		return exitUsage
	case ctx.Err() != nil:
		con.notef("interrupted")
	default:
		con.notef("%v", err)
	}
	return exitFailure
}

func rootCommand(con *console) *cobra.Command {
	var showVersion bool
	root := &cobra.Command{
		Use:           "tierctl",
		Short:         "Inspect, check and stream model weights through VRAM, RAM and disk",
		SilenceErrors: true,
		SilenceUsage:  true,
		RunE: func(cmd *cobra.Command, args []string) error {
			switch {
			case len(args) > 0:
				return usagef("unknown command %q", args[0])
			case showVersion:
				return con.print(currentVersion())
			case con.json:
				return usagef("--json needs a command")
			}
			return cmd.Help()
		},
	}
	root.Flags().BoolVar(&showVersion, "version", false, "print the version")
	root.PersistentFlags().BoolVar(&con.json, "json", false, "print one JSON value on standard output")
	root.AddCommand(
		benchCommand(con),
		budgetCommand(con),
		cacheCommand(con),
		completionCommand(con),
		demoCommand(con),
		doctorCommand(con),
		inspectCommand(con),
		lsCommand(con),
		packCommand(con),
		planCommand(con),
		pullCommand(con),
		runCommand(con),
		serveCommand(con),
		simulateCommand(con),
		topCommand(con),
		statsCommand(con),
		traceCommand(con),
		verifyCommand(con),
	)
	root.AddCommand(modelCommands(con)...)
	refuseUnknownTopics(root)
	return root
}

// refuseUnknownTopics makes "tierctl help nonsense" wrong usage, where cobra would exit 0.
func refuseUnknownTopics(root *cobra.Command) {
	root.InitDefaultHelpCmd()
	for _, cmd := range root.Commands() {
		if cmd.Name() == "help" {
			cmd.Args = func(_ *cobra.Command, topic []string) error {
				_, _, err := root.Find(topic)
				return err
			}
		}
	}
}

func noArgs(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return fmt.Errorf("%s takes no argument, but got %q", cmd.Name(), args[0])
	}
	return nil
}

// onePath accepts the arguments of a command that takes a checkpoint.
func onePath(cmd *cobra.Command, args []string) error {
	if len(args) != 1 {
		return fmt.Errorf("%s takes one PATH, a checkpoint's file, folder or URL, but got %d", cmd.Name(), len(args))
	}
	return nil
}
