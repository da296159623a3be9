package main

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/size"
)

// value is a flag that parses and checks its text at once, so that a bad one is a usage error.
type value[T any] struct {
	dst   *T
	parse func(string) (T, error)
	kind  string
	text  string
}

func (v *value[T]) String() string { return v.text }
func (v *value[T]) Type() string   { return v.kind }

func (v *value[T]) Set(text string) error {
	parsed, err := v.parse(text)
	if err == nil {
		*v.dst, v.text = parsed, text
	}
	return err
}

// define adds a flag to cmd. spec is its name and the kind of its value, as in
// "vram SIZE". The shell completes the value from choices.
func define[T any](cmd *cobra.Command, dst *T, parse func(string) (T, error), spec, usage string, choices ...string) {
	name, kind, _ := strings.Cut(spec, " ")
	cmd.Flags().Var(&value[T]{dst: dst, parse: parse, kind: kind}, name, usage)
	// This fails only for a flag that is absent or defined twice.
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp))
}

func parseRate(text string) (int64, error) {
	rate, err := size.ParseRate(text)
	if err == nil && rate == 0 {
		err = errors.New("a rate must be above zero, such as 25GB/s")
	}
	return rate, err
}

func parseDuration(text string) (time.Duration, error) {
	d, err := time.ParseDuration(text)
	if err != nil || d < 0 {
		return 0, errors.New("use a duration with its unit, such as 500us, 20ms or 1.5s")
	}
	return d, nil
}

func parseInterval(text string) (time.Duration, error) {
	d, err := parseDuration(text)
	if err == nil && d < time.Millisecond {
		err = errors.New("an interval must be at least 1ms")
	}
	return d, err
}

func parseCount(text string) (int, error) {
	n, err := strconv.Atoi(text)
	if err != nil || n < 1 || n > 1_000_000 {
		return 0, errors.New("use a whole number from 1 to 1000000")
	}
	return n, nil
}

// defineLogStats adds --log-stats, whose value may be left out.
func defineLogStats(cmd *cobra.Command, dst *time.Duration) {
	define(cmd, dst, parseInterval, "log-stats INTERVAL", "log the store's figures at this interval, and at the end")
	cmd.Flags().Lookup("log-stats").NoOptDefVal = "1s"
}

// attachInterval turns "--log-stats 2s" into "--log-stats=2s". The flag parser
// reads an optional value in the second form only.
func attachInterval(args []string) []string {
	joined := make([]string, 0, len(args))
	for _, arg := range args {
		if last := len(joined) - 1; last >= 0 && joined[last] == "--log-stats" {
			if _, err := time.ParseDuration(arg); err == nil {
				joined[last] += "=" + arg
				continue
			}
		}
		joined = append(joined, arg)
	}
	return joined
}
