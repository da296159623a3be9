package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/monitor"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

func runCommand(con *console) *cobra.Command {
	var (
		flags   storeFlags
		passes  = 5
		compute time.Duration
		metrics string
	)
	cmd := &cobra.Command{
		Use:   "run PATH",
		Short: "Stream a checkpoint pass after pass, as an engine would",
		Long: `Run acquires and releases every group in order, pass after pass, and shows
what each pass took and what each tier served. It ends with a verdict: what
limits a pass, and what more memory would buy.

Several devices each make every pass, at the same time. Bytes are their sums.`,
		Example: "  tierctl run /models/llama --vram 8GiB --ram 16GiB --passes 10 --compute 2ms",
		Args:    onePath,
		RunE: func(cmd *cobra.Command, args []string) error {
			var r runReport
			err := flags.withEngine(cmd.Context(), con, args[0], func(e *engine) (err error) {
				if metrics != "" {
					web, err := monitor.Listen(metrics, e.store, con.logger())
					if err != nil {
						return err
					}
					defer web.Close()
					web.Enter(monitor.Ready)
				}
				e.compute = compute
				r, err = runPasses(cmd.Context(), con, e, passes, func(weights) error { return nil })
				if err != nil {
					return err
				}
				steady := r.Passes[min(warmPasses, passes):]
				seconds, figures := total(steady).Seconds, r.Stats.Sub(r.warm)
				if flags.schedule {
					figures = timeLink(figures, r.Stats, time.Duration(seconds*1e9)*time.Duration(len(e.replicas)))
				}
				r.Verdict = judge(len(steady), seconds, meanDevice(figures, len(e.replicas)), compute*time.Duration(r.groups))
				if err := r.Verdict.advise(cmd.Context(), args[0], e.store.Device().Info(), &flags, r.setup); err != nil {
					con.warn(fmt.Sprintf("cannot tell what more memory would buy: %v", err))
				}
				return cmd.Context().Err()
			})
			if err != nil {
				return err
			}
			return con.print(r)
		},
	}
	flags.define(cmd)
	flags.defineSchedule(cmd)
	define(cmd, &passes, parseCount, "passes N", "how many times to go through the model (default 5)")
	define(cmd, &compute, parseDuration, "compute DURATION", "device time to spend on each group, such as 2ms (default none)")
	defineMetrics(cmd, &metrics)
	cmd.Flags().StringVar(&flags.socket, "socket", "", "open a control socket at `FILE`, for stats, ls and top (default none)")
	defineLogStats(cmd, &flags.logEvery)
	return cmd
}

type runReport struct {
	setup
	Passes  []pass         `json:"passes"`
	Stats   stats.Snapshot `json:"stats"`
	Verdict *verdict       `json:"verdict,omitempty"`
	Devices []deviceRun    `json:"devices,omitempty"`
	// Schedule is that of the device with least VRAM.
	Schedule *tiered.HoldingStatus `json:"schedule,omitempty"`

	warm stats.Snapshot // as the steady passes began
}

// deviceRun is one of several devices' part of a run.
type deviceRun struct {
	deviceSetup
	Passes []pass         `json:"passes"`
	Stats  stats.Snapshot `json:"stats"`
}

func runPasses(ctx context.Context, con *console, e *engine, passes int, visit func(weights) error) (runReport, error) {
	r := runReport{setup: e.setup()}
	bar := con.progress("streaming on "+r.Device, int64(passes*len(e.replicas))*r.Bytes)
	defer bar.end()
	for range passes {
		p, err := e.pass(ctx, bar, visit)
		if err != nil {
			return r, err
		}
		if r.Passes = append(r.Passes, p); len(r.Passes) == warmPasses {
			r.warm = e.store.Stats()
		}
	}
	r.Stats = e.store.Stats()
	if s := e.replicas[slices.Index(r.each(), r.smallest())].schedule; s != nil {
		r.Schedule = new(s.Status())
	}
	for i, d := range r.several {
		r.Devices = append(r.Devices, deviceRun{d, e.replicas[i].passes, e.replicas[i].view.Stats()})
	}
	return r, nil
}

func (r runReport) render(p *page) {
	r.setup.render(p)
	renderSchedule(p, r.Schedule)
	renderPasses(p, r.Passes)
	r.renderDevices(p)
	r.renderTiers(p)
	if r.Verdict != nil {
		r.Verdict.render(p, r.Device == "none")
	}
}

// renderPasses folds a long run's middle into one row. The first passes stay, since the store learns in them.
func renderPasses(p *page, passes []pass) {
	const most, first = 10, 3
	rows := [][]string{{"PASS", "TIME", "UPLOADED", "FROM DISK"}}
	for i := 0; i < len(passes); {
		label, n := strconv.Itoa(i+1), 1
		if i == first && len(passes) > most {
			label, n = fmt.Sprintf("%d-%d, mean", i+1, len(passes)-1), len(passes)-1-first
		}
		sum := total(passes[i : i+n])
		mean := time.Duration(sum.Seconds * 1e9 / float64(n))
		rows = append(rows, []string{label, brief(mean), size.Format(sum.Uploaded / int64(n)), size.Format(sum.Read / int64(n))})
		i += n
	}
	p.table("lrrr", rows)
}

func total(passes []pass) (sum pass) {
	for _, p := range passes {
		sum = pass{sum.Seconds + p.Seconds, sum.Uploaded + p.Uploaded, sum.Read + p.Read}
	}
	return sum
}

func (r runReport) renderDevices(p *page) {
	if len(r.Devices) == 0 {
		return
	}
	rows := [][]string{{"DEVICE", "BUDGET", "TIME", "UPLOADED", "FROM DISK", "LINK"}}
	for _, d := range r.Devices {
		sum := total(d.Passes)
		rows = append(rows, []string{
			d.Device, size.Format(d.VRAM), briefSeconds(sum.Seconds), size.Format(sum.Uploaded), size.Format(sum.Read), speed(d.Stats.UploadGBps()),
		})
	}
	p.table("lrrrrr", rows)
}

// renderTiers shows what each tier served. A fetch that ends in time is a hit
// of the top tier, so only the bytes tell where the weights came from.
func (r runReport) renderTiers(p *page) {
	rows := [][]string{{"TIER", "SERVED", "HITS", "WAITED", "PEAK", "SPEED"}}
	tier := func(name string, served int64, hits uint64, waited time.Duration, peak, speed string) {
		rows = append(rows, []string{name, size.Format(max(served, 0)), strconv.FormatUint(hits, 10), brief(waited), peak, speed})
	}
	s, moved, leased := r.Stats, total(r.Passes), r.Bytes*int64(len(r.Passes)*len(r.each()))
	if r.Device == "none" {
		tier("RAM", leased-moved.Read, s.RAMHits, s.RAMStallTime, size.Format(s.RAMPeak), "-")
	} else {
		tier("VRAM", leased-moved.Uploaded, s.VRAMHits, s.VRAMStallTime, size.Format(s.VRAMPeak), "-")
		tier("RAM", moved.Uploaded-moved.Read, s.RAMHits, s.RAMStallTime, size.Format(s.RAMPeak), speed(s.UploadGBps()))
	}
	tier("disk", moved.Read, s.NVMeHits, s.NVMeStallTime, "-", speed(s.NVMeGBps()))
	p.table("lrrrrr", rows)
}

func speed(gbps float64) string {
	if gbps == 0 {
		return "-"
	}
	return fmt.Sprintf("%.1f GB/s", gbps)
}
