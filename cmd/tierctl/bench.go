package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/bench"
	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/output"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/vram"
)

func benchCommand(con *console) *cobra.Command {
	var (
		flags     storeFlags
		opts      = bench.Options{Rounds: 5}
		reference string
	)
	cmd := &cobra.Command{
		Use:   "bench [PATH]",
		Short: "Measure the store beside the limits of the link and the disk",
		Long: `Bench measures each path that weights take, in turn with the plain copy or read
that limits it. With no PATH it writes the reference model, 7.5 GB, to a
temporary folder; on the sim device, a small one of the same shape.

It needs room for the whole model in VRAM and in RAM, and the cold benchmark
drops the model's files from the page cache.`,
		Example: "  tierctl bench\n  tierctl bench /models/llama --only ram,warm\n  tierctl bench --write-reference /nvme/reference",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if reference != "" {
				if len(args) > 0 {
					return usagef("give a PATH or --write-reference, not both")
				}
				return writeReference(con, reference)
			}
			if opts.Device, err = flags.openDevice(flags.device); err != nil {
				return err
			}
			defer func() { err = errors.Join(err, opts.Device.Close()) }()
			con.warn(settings.DeviceWarnings(opts.Device)...)
			if len(args) > 0 {
				opts.Path = args[0]
			} else if !opts.Device.Info().Host {
				dir, err := os.MkdirTemp("", "tierctl-bench-")
				if err != nil {
					return err
				}
				defer os.RemoveAll(dir)
				if opts.Path, err = writeBenchModel(con, opts.Device, dir); err != nil {
					return err
				}
			}
			cache, err := flags.cache.options()
			if err != nil {
				return err
			}
			opts.CacheDir, opts.CacheSize = cache.Dir, cache.Limit
			opts.Progress = func(name string) { con.notef("measuring %s on %s", name, opts.Device.Info().Name) }
			report, err := bench.Run(cmd.Context(), opts)
			if err != nil {
				return err
			}
			return con.print(benchReport{report})
		},
	}
	flags.defineDevice(cmd, "auto, cuda:N or sim (default auto)")
	define(cmd, &flags.simLink, parseRate, "sim-link RATE", "speed of the sim device's link, such as 25GB/s (default unlimited)")
	flags.cache.define(cmd)
	define(cmd, &opts.Rounds, parseCount, "rounds N", "how many times to measure each figure (default 5)")
	define(cmd, &opts.Only, parseBenchmarks, "only NAMES", "benchmarks to run, of "+strings.Join(bench.Names(), ",")+" (default all)", bench.Names()...)
	cmd.Flags().StringVar(&reference, "write-reference", "", "write the reference model to a new `FOLDER`, and measure nothing")
	return cmd
}

func parseBenchmarks(list string) ([]string, error) {
	names := strings.Split(strings.ReplaceAll(list, " ", ""), ",")
	for _, name := range names {
		if !slices.Contains(bench.Names(), name) {
			return nil, fmt.Errorf("choose from %s", strings.Join(bench.Names(), ", "))
		}
	}
	return names, nil
}

func writeBenchModel(con *console, dev vram.Device, dir string) (string, error) {
	shape, path := synth.Reference(), filepath.Join(dir, "reference")
	if settings.IsSim(dev.Info().Name) {
		shape.Hidden, shape.Intermediate, path = shape.Hidden/8, shape.Intermediate/8, path+"-small"
		shape.Vocabulary /= 8
	}
	con.notef("writing %s", text.Safe(path))
	if err := shape.Write(path); err != nil {
		return "", fmt.Errorf("%w; set TMPDIR to a disk with room, or give a PATH", err)
	}
	return path, nil
}

func writeReference(con *console, dir string) error {
	dir, err := output.Folder(dir)
	if err != nil {
		return err
	}
	if err := synth.Reference().Write(dir); err != nil {
		return err
	}
	return con.print(writtenReport{dir})
}

type writtenReport struct {
	Path string `json:"path"`
}

func (r writtenReport) render(p *page) { p.linef("Wrote the reference model to %s", text.Safe(r.Path)) }

type benchReport struct{ *bench.Report }

func (r benchReport) render(p *page) {
	p.linef("%s on %s (%s), %d cores, medians of %d", r.Model, r.Device, r.DeviceModel, r.Cores, r.Rounds)
	rows := [][]string{{"WHAT", "MEASURED", "", "RATIO", "RANGE", "OF"}}
	for _, result := range r.Results {
		row := []string{result.Name, fmt.Sprintf("%.2f", result.Value), result.Unit, "", "", ""}
		if result.Against != "" {
			row[3], row[5] = fmt.Sprintf("%.3f", result.Ratio), fmt.Sprintf("%s, %.2f", result.Against, result.Limit)
		}
		if result.Low != result.High {
			row[4] = fmt.Sprintf("%.2f-%.2f", result.Low, result.High)
		}
		if row[5] = cmp.Or(result.Skipped, row[5]); result.Skipped != "" {
			row[1] = "skipped"
		}
		rows = append(rows, row)
	}
	p.table("lrlrrl", rows)
}
