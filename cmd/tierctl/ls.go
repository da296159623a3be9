package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

func lsCommand(con *console) *cobra.Command {
	var groups bool
	cmd := &cobra.Command{
		Use:   "ls [MODEL...]",
		Short: "List a running store's models and groups: where they are, and who holds them",
	}
	cmd.Flags().BoolVar(&groups, "groups", false, "list the groups too, as naming a MODEL does")
	return onStore(cmd, func(ctx context.Context, c *client, names []string) error {
		status, err := c.status(ctx)
		if err != nil {
			return err
		}
		for _, name := range names {
			if !slices.ContainsFunc(status.Models, func(m tiered.ModelStatus) bool { return m.Name == name }) {
				return fmt.Errorf("the store has no model named %q; 'tierctl ls' lists those it has", name)
			}
		}
		if len(names) > 0 {
			unnamed := func(m tiered.ModelStatus) bool { return !slices.Contains(names, m.Name) }
			status.Models = slices.DeleteFunc(status.Models, unnamed)
			for i, d := range status.Devices {
				status.Devices[i].Models = slices.DeleteFunc(d.Models, unnamed)
			}
		}
		return con.print(listing{status, groups || len(names) > 0})
	})
}

type listing struct {
	tiered.Status
	groups bool
}

func (l listing) render(p *page) {
	s := l.Stats
	p.linef("Device   %s", deviceState(s))
	renderBudgets(p, s.Device, s.VRAMUsed, s.VRAMBudget, s.RAMUsed, s.RAMBudget)
	l.renderDevices(p)
	if len(l.Models) == 0 {
		p.linef("")
		p.linef("No models. Add one with 'tierctl load PATH'.")
		return
	}
	models := placements(l.Status)
	rows := [][]string{{"MODEL", "SIZE", "IN VRAM", "IN RAM", "ON DISK", "STATE"}}
	for _, m := range models {
		rows = append(rows, slices.Concat([]string{m.Name}, placeCells(m.Bytes, m.VRAMBytes, m.RAMBytes), []string{modelState(m)}))
	}
	p.table("lrrrrl", rows)
	renderHoldings(p, models)
	l.renderClients(p)
	for _, m := range models {
		if l.groups {
			p.linef("")
			p.linef("%s", strings.TrimSuffix(m.Name+", from "+m.Path, ", from "))
			renderPlacedGroups(p, m.Groups)
		}
	}
}

// placements returns the models. Of several devices it returns each model as each has it, named "llama on cuda:1".
func placements(status tiered.Status) (models []tiered.ModelStatus) {
	if len(status.Devices) == 0 {
		return status.Models
	}
	for _, whole := range status.Models {
		for _, d := range status.Devices {
			if i := slices.IndexFunc(d.Models, func(m tiered.ModelStatus) bool { return m.Name == whole.Name }); i >= 0 {
				m := d.Models[i]
				m.Name += " on " + d.Device
				models = append(models, m)
			}
		}
	}
	return models
}

func (l listing) renderDevices(p *page) {
	if len(l.Devices) == 0 {
		return
	}
	rows := [][]string{{"DEVICE", "USED", "BUDGET", "HEALTH"}}
	for _, d := range l.Devices {
		rows = append(rows, []string{d.Device, size.Format(d.Stats.VRAMUsed), size.Format(d.Stats.VRAMBudget), string(d.Stats.Health)})
	}
	p.table("lrrl", rows)
}

// renderHoldings gives the memory of each schedule or expert table, and then where it has the weights, by their raw sizes.
func renderHoldings(p *page, models []tiered.ModelStatus) {
	rows := [][]string{{"MODEL", "HOLDS", "VRAM", "RAM", "RAW", "PACKED", "STREAMED", "LINK A PASS", "STATE"}}
	for _, m := range models {
		for _, h := range m.Holdings {
			row := []string{m.Name, h.Kind}
			for _, bytes := range []int64{h.VRAMBytes, h.RAMBytes, h.RawBytes, h.PackedBytes, h.StreamedBytes, h.LinkBytes} {
				row = append(row, size.Format(bytes))
			}
			if h.Asleep {
				row = append(row, "asleep")
			} else if h.Yields {
				row = append(row, "yields")
			}
			rows = append(rows, row)
		}
	}
	if len(rows) > 1 {
		p.table("llrrrrrrl", rows)
	}
}

func (l listing) renderClients(p *page) {
	if len(l.Clients) == 0 {
		return
	}
	rows := [][]string{{"CLIENT", "LEASES", "MAPS"}}
	for _, c := range l.Clients {
		row := []string{c.Name, strconv.Itoa(c.Leases), size.Format(c.MappedBytes)}
		if c.Device != "" {
			row[0] += " on " + c.Device
		}
		if c.QuotaBytes > 0 {
			rows[0], row = append(rows[0][:3], "HOLDS", "QUOTA"), append(row, size.Format(c.HeldBytes), size.Format(c.QuotaBytes))
		}
		rows = append(rows, row)
	}
	p.table("lrrrr", rows)
}

func renderBudgets(p *page, device string, vramUsed, vramBudget, ramUsed, ramBudget int64) {
	if device != "none" {
		p.linef("VRAM     %s of %s", size.Format(vramUsed), size.Format(vramBudget))
	}
	p.linef("RAM      %s of %s", size.Format(ramUsed), size.Format(ramBudget))
}

func placeCells(bytes, inVRAM, inRAM int64) []string {
	return []string{size.Format(bytes), size.Format(inVRAM), size.Format(inRAM), size.Format(max(bytes-inVRAM-inRAM, 0))}
}

func modelState(m tiered.ModelStatus) string {
	var notes, holders []string
	pinned := 0
	for _, g := range m.Groups {
		if holders = append(holders, g.Holders...); g.Pinned {
			pinned++
		}
	}
	if m.Asleep {
		notes = append(notes, "asleep")
	}
	if m.Priority != 0 {
		notes = append(notes, "priority "+strconv.Itoa(m.Priority))
	}
	if pinned > 0 {
		notes = append(notes, count(pinned, "group")+" pinned")
	}
	slices.Sort(holders)
	return strings.Join(withHolders(notes, slices.Compact(holders)), "; ")
}

func withHolders(notes, holders []string) []string {
	if len(holders) == 0 {
		return notes
	}
	return append(notes, "held by "+strings.Join(holders, ", "))
}

func renderPlacedGroups(p *page, groups []tiered.GroupStatus) {
	tierNames := map[stats.Tier]string{stats.VRAM: "VRAM", stats.RAM: "RAM", stats.NVMe: "disk"}
	rows := [][]string{{"GROUP", "TIER", "SIZE", "IN VRAM", "IN RAM", "ON DISK", "STATE"}}
	for len(groups) > 0 {
		g, n := groups[0], placedAlike(groups)
		var notes []string
		if n > 1 {
			_, last := cutNumber(groups[n-1].Name)
			g.Name += "-" + strconv.Itoa(last)
			notes = append(notes, "each of "+count(n, "expert"))
		}
		if g.Pinned {
			notes = append(notes, "pinned")
		}
		state := strings.Join(withHolders(notes, g.Holders), "; ")
		rows = append(rows, slices.Concat([]string{g.Name, tierNames[g.Tier]}, placeCells(g.Bytes, g.VRAMBytes, g.RAMBytes), []string{state}))
		groups = groups[n:]
	}
	p.table("llrrrrl", rows)
}

// placedAlike returns how many of the first groups make one row: experts numbered in a run, and otherwise the same.
func placedAlike(groups []tiered.GroupStatus) int {
	first := groups[0]
	stem, number := cutNumber(first.Name)
	n := 1
	for ; first.Expert && number >= 0 && n < len(groups); n++ {
		g := groups[n]
		if g.Name != stem+strconv.Itoa(number+n) || g.Bytes != first.Bytes || g.Tier != first.Tier ||
			g.Pinned != first.Pinned || !slices.Equal(g.Holders, first.Holders) {
			break
		}
	}
	return n
}
