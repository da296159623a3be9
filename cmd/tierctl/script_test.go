package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
)

// TestScripts runs testdata/*.txtar, which have these commands besides testscript's own:
//
//	tierctl ARGS        run in process and expect exit 0; with !, exit 1
//	misuse ARGS         run tierctl and expect exit 2, with nothing on standard output
//	model FILE SPEC...  write a checkpoint of U8 noise; see parseSpec
//	field PATH VALUE    standard output is one JSON value, with VALUE at PATH (such as a.0.b or a.len)
//	sums FILE           standard output lists the hashes of what model wrote to FILE
//
// Scripts share the process's working folder, so their paths start with $WORK.
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"tierctl": func(ts *testscript.TestScript, neg bool, args []string) {
				want := exitOK
				if neg {
					want = exitFailure
				}
				expectExit(t.Context(), ts, want, args)
			},
			"misuse": func(ts *testscript.TestScript, _ bool, args []string) { expectExit(t.Context(), ts, exitUsage, args) },
			"model":  writeModelCmd,
			"field":  fieldCmd,
			"sums":   sumsCmd,
		},
	})
}

func expectExit(ctx context.Context, ts *testscript.TestScript, want int, args []string) {
	var stdout bytes.Buffer
	got := execute(ctx, args, &stdout, ts.Stderr())
	if got != exitOK && stdout.Len() > 0 {
		ts.Fatalf("exit %d, with output: %s", got, &stdout)
	}
	_, err := stdout.WriteTo(ts.Stdout())
	ts.Check(err)
	if got != want {
		ts.Fatalf("exit %d, want %d", got, want)
	}
}

// parseSpec reads NAME=2x3, a tensor and its shape, or NAME=2x3*N, N tensors
// numbered at the name's %d. The name may hold Go's escapes.
func parseSpec(ts *testscript.TestScript, spec string) (tensors []synth.Tensor) {
	number := func(text string) int {
		n, err := strconv.Atoi(text)
		ts.Check(err)
		return n
	}
	name, rest, _ := strings.Cut(spec, "=")
	name, err := strconv.Unquote(`"` + name + `"`)
	ts.Check(err)
	dims, copies, repeated := strings.Cut(rest, "*")
	if !repeated {
		copies = "1"
	}
	var shape []int64
	for dim := range strings.SplitSeq(dims, "x") {
		shape = append(shape, int64(number(dim)))
	}
	for i := range number(copies) {
		tensors = append(tensors, synth.Tensor{Name: strings.Replace(name, "%d", strconv.Itoa(i), 1), DType: "U8", Shape: shape})
	}
	return tensors
}

func writeModelCmd(ts *testscript.TestScript, _ bool, args []string) {
	var tensors []synth.Tensor
	for _, spec := range args[1:] {
		tensors = append(tensors, parseSpec(ts, spec)...)
	}
	noise := synth.Noise(7)
	ts.Check(synth.Write(ts.MkAbs(args[0]), tensors, noise))

	sums := make(map[string]string)
	for i, t := range tensors {
		elements := int64(1)
		for _, dim := range t.Shape {
			elements *= dim
		}
		data := make([]byte, elements)
		noise(i, 0, data)
		sums[t.Name] = fmt.Sprintf("%x", sha256.Sum256(data))
	}
	ts.Setenv("sums:"+filepath.Base(args[0]), fmt.Sprintf("%q", sums))
}

func sumsCmd(ts *testscript.TestScript, _ bool, args []string) {
	var r struct {
		Tensors []struct{ Name, SHA256 string }
	}
	ts.Check(json.Unmarshal([]byte(ts.ReadFile("stdout")), &r))
	sums := make(map[string]string)
	for _, t := range r.Tensors {
		sums[t.Name] = t.SHA256
	}
	if got, want := fmt.Sprintf("%q", sums), ts.Getenv("sums:"+args[0]); got != want || len(sums) != len(r.Tensors) {
		ts.Fatalf("%d hashes: %s\nwant %s", len(r.Tensors), got, want)
	}
}

func fieldCmd(ts *testscript.TestScript, neg bool, args []string) {
	var v any
	ts.Check(json.Unmarshal([]byte(ts.ReadFile("stdout")), &v))
	for key := range strings.SplitSeq(args[0], ".") {
		switch parent := v.(type) {
		case map[string]any:
			v = parent[key]
		case []any:
			v = len(parent)
			if i, err := strconv.Atoi(key); err == nil {
				v = parent[i]
			}
		default:
			v = nil
		}
	}
	if v == nil {
		ts.Fatalf("no field %s", args[0])
	}
	got, err := json.Marshal(v)
	ts.Check(err)
	if equal := strings.Trim(string(got), `"`) == args[1]; equal == neg {
		ts.Fatalf("%s is %s", args[0], got)
	}
}
