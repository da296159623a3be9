package replay

import (
	"bytes"
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/tierstore/tierstore/internal/trace"
)

// script declares m/a to m/f, of 10 bytes each, on lines 1 to 6. Then a step is
// a record, or the letters of the groups to acquire.
func script(steps ...string) string {
	var b strings.Builder
	for _, g := range "abcdef" {
		fmt.Fprintf(&b, `{"group": "m/%c", "bytes": 10}`+"\n", g)
	}
	for _, step := range steps {
		if step[0] != '{' {
			step = `{"acquire": ["m/` + strings.Join(strings.Split(step, ""), `", "m/`) + `"]}`
		}
		b.WriteString(step + "\n")
	}
	return b.String()
}

func run(text string, budget int64) (Policies, error) {
	t, err := Load(strings.NewReader(text))
	if err != nil {
		return Policies{}, err
	}
	points, err := t.Run(context.Background(), budget)
	if err != nil {
		return Policies{}, err
	}
	return points[0].Policies, nil
}

func TestRivals(t *testing.T) {
	const pinA, sleep = `{"pin": ["m/a"]}`, `{"sleep": "m"}`
	for name, c := range map[string]struct {
		steps []string
		want  [3]int64 // uploads of LRU, LFU and Belady, with room for two groups
	}{
		"cycle":              {strings.Fields("a b c a b c"), [3]int64{6, 6, 4}},
		"favourite":          {strings.Fields("a a b c a"), [3]int64{4, 3, 3}},
		"together":           {strings.Fields("a b ca"), [3]int64{3, 3, 3}},
		"named twice":        {strings.Fields("aab"), [3]int64{2, 2, 2}},
		"pin":                {[]string{pinA, "b", "c", "b", "a"}, [3]int64{4, 4, 4}},
		"pins do not nest":   {[]string{pinA, pinA, `{"unpin": ["m/a", "m/b"]}`, "bc"}, [3]int64{3, 3, 3}},
		"sleep spares holds": {[]string{"a", "b", sleep, "b", "a"}, [3]int64{3, 3, 3}},
		"wake what fits":     {[]string{`{"wake": "m"}`, "a", "b"}, [3]int64{2, 2, 2}},
		"reload":             {[]string{pinA, "a", `{"unload": "m"}`, script(), "ab"}, [3]int64{3, 3, 3}},
		"end releases":       {[]string{"ab", `{"end": 0}`, `{"acquire": ["m/c"], "consumer": 1}`}, [3]int64{3, 3, 3}},
	} {
		p, err := run(script(c.steps...), 20)
		if got := [3]int64{p.LRU.UploadedBytes / 10, p.LFU.UploadedBytes / 10, p.Belady.UploadedBytes / 10}; err != nil || got != c.want {
			t.Errorf("%s: got %v, %v; want %v", name, got, err, c.want)
		}
	}
}

func TestHintsCountAsHitsAndAsUploads(t *testing.T) {
	got, err := run(`{"group": "m/experts.0", "bytes": 1}
		{"group": "m/experts.1", "bytes": 2}
		{"group": "m/experts.2", "bytes": 4}
		{"hint": ["m/experts.0", "m/experts.1"]}
		{"acquire": ["m/experts.0", "m/experts.2"]}
		{"acquire": ["m/experts.0", "m/experts.2"]}
		{"sleep": "m"}`, 7)
	want := Result{HitRate: 0.75, ResidentRate: 0.5, UploadedBytes: 7, PrefetchedBytes: 3, WastedBytes: 2}
	if err != nil || got.Default != want || got.LRU != (Result{HitRate: 0.5, ResidentRate: 0.5, UploadedBytes: 5}) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestRefusals(t *testing.T) {
	const lease = `{"acquire": ["m/a", "m/b"], "id": 1}`
	for want, steps := range map[string][]string{
		`line 7: the group "m/z" is not declared`:                     {"z"},
		`line 7: the group "m/a" was declared differently on line 1`:  {`{"group": "m/a", "bytes": 11}`},
		"line 8: the id 1 still belongs to the acquire on line 7":     {lease, lease},
		"line 9: no lease has the id 1":                               {lease, `{"release": 1}`, `{"release": 1}`},
		"line 8: consumer 0 ends while":                               {lease, `{"end": 0}`},
		"line 8: the model is unloaded while":                         {lease, `{"unload": "m"}`},
		"line 8: the acquire takes 30 B, and the budget is 20 B":      {"a", "abc"},
		"the least budget for this trace is 40B":                      {"abc", "abcd"},
		"line 8: the pin takes 10 B while other leases and pins hold": {lease, `{"pin": ["m/c"]}`},
		`no "acquire" record`:                                         {},
	} {
		if _, err := run(script(steps...), 20); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// drawTrace records three consumers that do whatever a store allows, with two models.
func drawTrace(t *rapid.T, sizes *rapid.Generator[int64]) *bytes.Buffer {
	var out bytes.Buffer
	w := trace.NewWriter(&out)
	defer w.Close()
	names, models := strings.Fields("a b c d e f"), []string{"m", "n"}
	load := func(model string) {
		for i, name := range names {
			w.Group(model, name, sizes.Draw(t, "size"), i > 3)
		}
	}
	load("m")
	load("n")
	w.Acquire(0, 0, "m", nil)
	var leases []uint64
	release := func(keep int) {
		for ; len(leases) > keep; leases = leases[1:] {
			w.Release(leases[0])
		}
	}
	for id := range rapid.Uint64Range(1, 120).Draw(t, "steps") {
		model, consumer := rapid.SampledFrom(models).Draw(t, "model"), rapid.IntRange(1, 3).Draw(t, "consumer")
		groups := rapid.SliceOfN(rapid.SampledFrom(names), 0, 2).Draw(t, "groups")
		switch rapid.IntRange(0, 24).Draw(t, "action") {
		case 10:
			w.Hint(consumer, model, groups)
		case 11:
			w.Pin(model, groups)
		case 12:
			w.Unpin(model, names)
		case 13:
			w.Priority(model, consumer)
		case 14:
			w.Sleep(model)
		case 15:
			w.Wake(model, groups)
		case 16:
			release(0)
			w.Unload(model)
			load(model)
		case 17:
			release(0)
			w.EndConsumer(consumer)
		default:
			release(consumer - 1)
			w.Acquire(consumer, id+1, model, groups)
			leases = append(leases, id+1)
		}
	}
	return &out
}

func TestAnyTraceRunsFromItsLeastBudget(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		sizes := rapid.SampledFrom([]*rapid.Generator[int64]{rapid.Just[int64](4), rapid.Int64Range(0, 9)}).Draw(t, "sizes")
		tr, err := Load(drawTrace(t, sizes))
		if err != nil {
			t.Fatal(err)
		}
		least := tr.LeastBudget()
		if least > 0 && tr.Fits(least-1) == nil {
			t.Fatalf("less than the least budget, %d, fits", least)
		}
		points, err := tr.Run(t.Context(), least, least+4, least+13)
		if err != nil {
			t.Fatal(err)
		}
		for _, point := range points {
			p := point.Policies
			if best := min(p.Default.UploadedBytes, p.LRU.UploadedBytes, p.LFU.UploadedBytes); tr.BeladyCaveat() == "" && best < p.Belady.UploadedBytes {
				t.Fatalf("Belady is called a bound, and is beaten: %+v", point)
			}
		}
	})
}

func TestRunStopsWhenCancelled(t *testing.T) {
	tr, err := Load(strings.NewReader(script("a")))
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := tr.Run(ctx, 10); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestChartIsValidForAnyFigures(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		bytes := rapid.Int64Range(0, 1<<61)
		first := Point{Budget: bytes.Draw(t, "from"), Policies: Policies{LRU: Result{UploadedBytes: bytes.Draw(t, "uploads")}}}
		last := Point{Budget: first.Budget + bytes.Draw(t, "span")}
		svg := Chart{Title: "<a&b>\x00\xff\uFFFF", Points: []Point{first, last}, Mark: last.Budget}.SVG()
		var picture struct {
			Lines []struct{} `xml:"polyline"`
			Texts []string   `xml:"text"`
		}
		err := xml.Unmarshal(svg, &picture)
		if err != nil || len(picture.Lines) != 5 || len(picture.Texts) > 33 || strings.Contains(string(svg), "NaN") {
			t.Fatalf("%v in %s", err, svg)
		}
	})
}
