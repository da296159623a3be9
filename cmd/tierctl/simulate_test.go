package main

import (
	"bytes"
	"strings"
	"testing"
)

func TestSimulateReadsAKilledRecorderFromStandardInput(t *testing.T) {
	var stdout, stderr bytes.Buffer
	cmd := simulateCommand(newConsole(&stdout, &stderr))
	cmd.SetArgs([]string{"-", "--vram", "100%"})
	cmd.SetIn(strings.NewReader(`{"group": "m/a", "bytes": 1}` + "\n" + `{"acquire": ["m/a"]}` + "\n" + `{"acqu`))
	if err := cmd.ExecuteContext(t.Context()); err != nil {
		t.Fatal(err)
	}
	if !strings.Contains(stdout.String(), "standard input, 1 acquire") || !strings.Contains(stderr.String(), "warning: line 3 is cut short") {
		t.Errorf("got %q and %q", &stdout, &stderr)
	}
}
