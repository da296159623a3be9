package top

import (
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/stats"
)

// The columns at which the second and third figures of a row start.
const (
	secondColumn = 33
	thirdColumn  = 58
)

// summary returns the rows above the models.
func (v *view) summary() []line {
	s := v.recent
	rows := []line{v.title()}
	if v.err != nil {
		rows = append(rows, line{{v.quote("Trying again: "+strings.ReplaceAll(v.err.Error(), "\n", " "), v.width), warning}})
	}
	if s.HealthCause != "" {
		rows = append(rows, line{{v.quote("First fault: "+s.HealthCause, v.width), warning}})
	}
	rows = append(rows, nil)
	if !v.onHost() {
		rows = append(rows, v.fill(stats.VRAM, s.VRAMUsed, s.VRAMBudget, s.VRAMLeased, s.VRAMPinned))
	}
	rows = append(rows, v.fill(stats.RAM, s.RAMUsed, s.RAMBudget, s.RAMLeased, s.RAMPinned), v.hits(), v.prefetch())
	if !v.onHost() {
		rows = append(rows, v.traffic("Link", s.BytesUploaded, s.UploadTime, v.deviceSeconds(), s.UploadsUnmeasured))
	}
	return append(rows, v.traffic("Disk", s.NVMeBytes, s.NVMeTime, s.Elapsed.Seconds(), 0), v.stalls(), nil)
}

// onHost reports whether the store has no device, so that RAM is its top tier.
func (v *view) onHost() bool { return v.status.Device == "none" }

func (v *view) topTier() stats.Tier {
	if v.onHost() {
		return stats.RAM
	}
	return stats.VRAM
}

func (v *view) title() line {
	var state line
	switch health := v.recent.Health; {
	case v.err != nil:
		state.add(alarm, " NO ANSWER ")
	case health == stats.Healthy:
		state.add(good, string(health))
	default:
		state.addf(alarm, " %s ", v.quote(strings.ToUpper(string(health)), 10))
	}
	window := "last " + brief(v.recent.Elapsed)
	switch {
	case v.err != nil:
		window = "figures are old"
	case v.paused:
		window = "paused"
	}

	l := labelled(strong, "Device")
	if n := len(v.devices); n > 0 {
		l.addf(strong, "%d devices ", n)
	} else {
		l.add(strong, v.quote(v.status.Device, 12)+" ")
	}
	switch {
	case settings.IsSim(v.status.Device):
		l.add(warning, "(simulated, not a real GPU)")
	case v.onHost():
		l.add(plain, "(weights are served from RAM)")
	default:
		l.add(plain, v.quote(v.status.DeviceModel, v.width-l.width()-state.width()-len(window)-4))
	}
	l.add(plain, "  ")
	l = append(l, state...)
	l.alignRight(plain, window, v.width)
	return l
}

func (v *view) fill(tier stats.Tier, used, budget, leased, pinned int64) line {
	l := append(labelled(tierStyles[tier].Bold(true), tierNames[tier]), v.bar(tier, used, budget)...)
	l.addf(plain, " of %-9s leased %-9s pinned %s", size.Format(budget), size.Format(leased), size.Format(pinned))
	return l
}

func (v *view) bar(tier stats.Tier, used, budget int64) (l line) {
	const figures = 58 // the columns that all but the bar may take
	share := ratio(float64(used), float64(budget))
	bar := min(max(v.width-indent-figures, 5), 40)
	full := int(math.Round(min(max(share, 0), 1) * float64(bar)))

	l.add(tierStyles[tier], strings.Repeat(v.full, full))
	l.add(faint, strings.Repeat(v.empty, bar-full))
	l.addf(strong, " %3.0f%%", 100*share)
	return l
}

func (v *view) hits() line {
	s := v.recent
	l := labelled(strong, "Hits")
	if s.TotalAccesses() == 0 {
		l.add(faint, "nothing was acquired")
		return l
	}
	top, rate := v.topTier(), s.VRAMHitRate()
	if v.onHost() {
		rate = s.RAMHitRate()
	}
	l.add(tierStyles[top], tierNames[top])
	l.addf(plain, " %.1f%% of %s", 100*rate, v.rate(s.TotalAccesses()))
	l.tab(secondColumn)
	if !v.onHost() && s.VRAMHits < s.TotalAccesses() {
		l.add(tierStyles[stats.RAM], tierNames[stats.RAM])
		l.addf(plain, " %.1f%% of misses", 100*s.RAMHitRate())
	}
	l.tab(thirdColumn)
	l.add(tierStyles[stats.NVMe], tierNames[stats.NVMe])
	l.add(plain, " "+v.rate(s.NVMeHits))
	return l
}

func (v *view) prefetch() line {
	s := v.recent
	l := labelled(strong, "Prefetch")
	inTime, late := "in time "+v.rate(s.PrefetchHits), "late "+v.rate(s.PrefetchLate)
	if s.PrefetchRequests > 0 { // a window can see the use of what was asked for before it
		inTime += fmt.Sprintf(" (%.0f%%)", 100*min(s.PrefetchEffectiveness(), 1))
		late += fmt.Sprintf("  used %.0f%%", 100*min(s.PrefetchUseRate(), 1))
	}
	l.add(plain, inTime)
	l.tab(secondColumn)
	l.add(plain, late)
	l.tab(thirdColumn)
	l.add(plain, "wasted "+bandwidth(s.PrefetchWastedBytes, s.Elapsed))
	return l
}

func (v *view) traffic(label string, bytes uint64, busy time.Duration, ofSeconds float64, unmeasured uint64) line {
	l := labelled(strong, label)
	l.add(plain, bandwidth(bytes, v.recent.Elapsed))
	l.tab(secondColumn)
	if unmeasured > 0 {
		l.add(plain, "busy time unmeasured")
		return l
	}
	l.addf(plain, "busy %.0f%%", 100*min(ratio(busy.Seconds(), ofSeconds), 1))
	if bytes > 0 && busy > 0 {
		l.tab(thirdColumn)
		l.add(plain, bandwidth(bytes, busy)+" while busy")
	}
	return l
}

// stalls names each wait by its cause. The top tier's is for room, and another's for the way up from it.
func (v *view) stalls() line {
	s := v.recent
	l := labelled(strong, "Stalls")
	cause := func(name string, waited time.Duration) {
		share, style := ratio(waited.Seconds(), v.deviceSeconds()), plain
		if share >= 0.1 {
			style = warning
		}
		l.addf(style, "for %s %.1f%%", name, 100*share)
	}
	if v.onHost() {
		cause("room", s.RAMStallTime)
	} else {
		cause("room", s.VRAMStallTime)
		l.tab(secondColumn)
		cause("the link", s.RAMStallTime)
	}
	l.tab(thirdColumn)
	cause("the disk", s.NVMeStallTime)
	if s.StallsUnmeasured > 0 {
		l.add(warning, " +?")
	}
	return l
}

// rate returns a count over the recent window, for each second.
func (v *view) rate(n uint64) string {
	rate := ratio(float64(n), v.recent.Elapsed.Seconds())
	if rate > 0 && rate < 10 {
		return fmt.Sprintf("%.1f/s", rate)
	}
	return humanize.Commaf(math.Round(rate)) + "/s"
}

func bandwidth(bytes uint64, over time.Duration) string {
	rate := ratio(float64(bytes), over.Seconds())
	if rate > 0 && rate < 1e8 {
		return fmt.Sprintf("%.1f MB/s", rate/1e6)
	}
	return fmt.Sprintf("%.2f GB/s", rate/1e9)
}

// brief returns d without the digits that nobody reads.
func brief(d time.Duration) string {
	switch {
	case d >= time.Minute:
		return d.Round(time.Second).String()
	case d < time.Second:
		return d.Round(time.Millisecond).String()
	}
	return fmt.Sprintf("%.1fs", d.Seconds())
}

func ratio(part, whole float64) float64 {
	if whole <= 0 {
		return 0
	}
	return part / whole
}
