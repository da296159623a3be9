package top

import (
	"strings"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

// body returns the rows that scroll: one for each of several devices, and then the models.
func (v *view) body(height int) (rows []line) {
	for _, s := range v.devices {
		rows = append(rows, v.device(s))
	}
	if len(rows) > 0 {
		rows = append(rows, nil)
	}
	return append(rows, v.models(height-len(rows))...)
}

func (v *view) device(s stats.Snapshot) line {
	l := append(labelled(strong, v.quote(s.Device, 12)), v.bar(stats.VRAM, s.VRAMUsed, s.VRAMBudget)...)
	l.addf(plain, " of %-9s ", size.Format(s.VRAMBudget))
	if s.Health != stats.Healthy {
		l.addf(alarm, " %s ", v.quote(strings.ToUpper(string(s.Health)), 10))
		l.add(plain, " ")
	}
	if s.Health != stats.Lost {
		l.addf(plain, "link %-11s", bandwidth(s.BytesUploaded, s.Elapsed))
		l.addf(plain, " stalled %.1f%%", 100*ratio((s.VRAMStallTime+s.RAMStallTime+s.NVMeStallTime).Seconds(), s.Elapsed.Seconds()))
	}
	return l
}

// placed returns the models, and of several devices each one's under its name.
func (v *view) placed() (models []tiered.ModelStatus) {
	if len(v.status.Devices) == 0 {
		return v.status.Models
	}
	for _, d := range v.status.Devices {
		for _, m := range d.Models {
			m.Name = d.Device + " " + m.Name
			models = append(models, m)
		}
	}
	return models
}

// deviceSeconds returns the recent window once for each device, of which their busy and stalled times are a share.
func (v *view) deviceSeconds() float64 {
	return v.recent.Elapsed.Seconds() * float64(max(len(v.devices), 1))
}
