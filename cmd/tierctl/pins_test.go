package main

import (
	"encoding/json"
	"fmt"
	"io"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tierstore/tierstore/internal/pins"
)

func TestPinnedCommands(t *testing.T) {
	facts := commandFacts(rootCommand(newConsole(io.Discard, io.Discard)))
	facts = append(facts, fmt.Sprintf("exit ok=%d failure=%d usage=%d", exitOK, exitFailure, exitUsage))
	pins.Check(t, "../../internal/pins/testdata/commands.txt", facts)
}

func commandFacts(cmd *cobra.Command) []string {
	path := cmd.CommandPath()
	facts := []string{path}
	for _, alias := range cmd.Aliases {
		facts = append(facts, path+" alias "+alias)
	}
	required := path + " requires:"
	describe := func(flag *pflag.Flag) {
		fact := fmt.Sprintf("%s --%s %s", path, flag.Name, flag.Value.Type())
		facts = append(facts, fact)
		if flag.Shorthand != "" {
			facts = append(facts, fact+" short -"+flag.Shorthand)
		}
		if flag.NoOptDefVal != "" && flag.Value.Type() != "bool" {
			facts = append(facts, fact+" value optional")
		}
		if flag.Annotations[cobra.BashCompOneRequiredFlag] != nil {
			required += " --" + flag.Name
		}
	}
	cmd.LocalFlags().VisitAll(describe)
	cmd.InheritedFlags().VisitAll(describe)
	facts = append(facts, required) // one line, so that requiring another flag is a break
	for _, sub := range cmd.Commands() {
		facts = append(facts, commandFacts(sub)...)
	}
	return facts
}

// The other reports are pinned by their types, in internal/pins. This one writes its own JSON.
func TestPinnedStatsReport(t *testing.T) {
	text, err := json.Marshal(statsReport{rates: true, devices: make([]statsReport, 2)})
	if err != nil {
		t.Fatal(err)
	}
	var report map[string]any
	if err := json.Unmarshal(text, &report); err != nil {
		t.Fatal(err)
	}
	var facts []string
	for name, value := range report {
		facts = append(facts, "stats ."+name)
		inner, _ := value.(map[string]any)
		for key := range inner {
			facts = append(facts, "stats ."+name+"."+key)
		}
	}
	pins.Check(t, "../../internal/pins/testdata/stats_report.txt", facts)
}
