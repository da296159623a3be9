package main

import (
	"cmp"
	"fmt"
	"regexp"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tierstore/tierstore/internal/home"
)

// pathWord matches what usage text calls a path. It is how a flag or an argument is known to be one.
var pathWord = regexp.MustCompile(`\b(PATH|FILE|FOLDER|TRACE)\b`)

// expandPaths reads ~ in a command's flags, and in its arguments, which it changes in place.
func expandPaths(cmd *cobra.Command, args []string) (err error) {
	if pathWord.MatchString(cmd.Use) {
		for i := range args {
			if args[i], err = home.Expand(args[i]); err != nil {
				return err
			}
		}
	}
	cmd.Flags().Visit(func(f *pflag.Flag) {
		if flagErr := expandFlag(f); flagErr != nil {
			err = cmp.Or(err, fmt.Errorf("--%s: %w", f.Name, flagErr))
		}
	})
	return err
}

func expandFlag(f *pflag.Flag) error {
	if kind, _ := pflag.UnquoteUsage(f); !pathWord.MatchString(kind) {
		return nil
	}
	path, err := home.Expand(f.Value.String())
	if err != nil || path == f.Value.String() {
		return err
	}
	return f.Value.Set(path)
}
