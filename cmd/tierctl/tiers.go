package main

import (
	"fmt"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/stats"
)

// renderTiers shows what each tier served. A group that was fetched ahead in
// time counts for the top tier, so the bytes that each tier sent up stand beside the groups.
func renderTiers(p *page, s stats.Snapshot) {
	rows := [][]string{{"TIER", "GROUPS SERVED", "WAITED", "PEAK", "SENT UP", "SPEED"}}
	tier := func(name string, hits uint64, waited time.Duration, rest ...string) {
		rows = append(rows, append([]string{name, humanize.Comma(int64(hits)), brief(waited)}, rest...))
	}
	if s.Device == "none" {
		tier("RAM", s.RAMHits, s.RAMStallTime, size.Format(s.RAMPeak), "-", "-")
	} else {
		tier("VRAM", s.VRAMHits, s.VRAMStallTime, size.Format(s.VRAMPeak), "-", "-")
		tier("RAM", s.RAMHits, s.RAMStallTime, size.Format(s.RAMPeak), size.Format(int64(s.BytesUploaded)), speed(s.UploadGBps()))
	}
	tier("disk", s.NVMeHits, s.NVMeStallTime, "-", size.Format(int64(s.NVMeBytes)), speed(s.NVMeGBps()))
	p.table("lrrrrr", rows)
}

func speed(gbps float64) string {
	if gbps == 0 {
		return "-"
	}
	return fmt.Sprintf("%.1f GB/s", gbps)
}
