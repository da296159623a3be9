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
			status.Models = slices.DeleteFunc(status.Models, func(m tiered.ModelStatus) bool { return !slices.Contains(names, m.Name) })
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
	if len(l.Models) == 0 {
		p.linef("")
		p.linef("No models. Add one with 'tierctl load PATH'.")
		return
	}
	rows := [][]string{{"MODEL", "SIZE", "IN VRAM", "IN RAM", "ON DISK", "STATE"}}
	for _, m := range l.Models {
		rows = append(rows, slices.Concat([]string{m.Name}, placeCells(m.Bytes, m.VRAMBytes, m.RAMBytes), []string{modelState(m)}))
	}
	p.table("lrrrrl", rows)
	if len(l.Clients) > 0 {
		rows = [][]string{{"CLIENT", "LEASES", "MAPS"}}
		for _, c := range l.Clients {
			rows = append(rows, []string{c.Name, strconv.Itoa(c.Leases), size.Format(c.MappedBytes)})
		}
		p.table("lrr", rows)
	}
	for _, m := range l.Models {
		if l.groups {
			p.linef("")
			p.linef("%s", strings.TrimSuffix(m.Name+", from "+m.Path, ", from "))
			renderPlacedGroups(p, m.Groups)
		}
	}
}

func renderBudgets(p *page, device string, vramUsed, vramBudget, ramUsed, ramBudget int64) {
	if device != "none" {
		p.linef("VRAM     %s of %s", size.Format(vramUsed), size.Format(vramBudget))
	}
	p.linef("RAM      %s of %s", size.Format(ramUsed), size.Format(ramBudget))
}

func placeCells(bytes, inVRAM, inRAM int64) []string {
	return []string{size.Format(bytes), size.Format(inVRAM), size.Format(inRAM), size.Format(bytes - inVRAM - inRAM)}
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
