package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"

	"github.com/tierstore/tierstore/internal/probe"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// Options say what to measure.
type Options struct {
	// Device must be a GPU or the simulator, with room for the model.
	Device vram.Device
	// Path is the checkpoint. A remote one is pulled first, and has no warm, packed or cold benchmark.
	Path string
	// CacheDir and CacheSize are as in [tiered.Options], for a remote checkpoint.
	CacheDir  string
	CacheSize int64
	// Rounds is how many times each figure is measured. The default is five.
	Rounds int
	// Only names the benchmarks to run. The default is all of [Names].
	Only []string
	// Progress, if set, hears of each benchmark as it starts.
	Progress func(name string)
}

// Report is the outcome of a run.
type Report struct {
	Device      string   `json:"device"`
	DeviceModel string   `json:"device_model"`
	Cores       int      `json:"cores"`
	Model       string   `json:"model"`
	ModelBytes  int64    `json:"model_bytes"`
	Rounds      int      `json:"rounds"`
	Results     []Result `json:"results"`
}

// Result is one figure, as the median of the rounds.
type Result struct {
	Name  string  `json:"name"`
	Unit  string  `json:"unit,omitempty"`
	Value float64 `json:"value"`
	// Limit is what Against names, in the same unit. Ratio is the median of the
	// rounds' values over their limits, and lies between Low and High.
	Against string  `json:"against,omitempty"`
	Limit   float64 `json:"limit,omitempty"`
	Ratio   float64 `json:"ratio,omitempty"`
	Low     float64 `json:"ratio_low,omitempty"`
	High    float64 `json:"ratio_high,omitempty"`
	// Skipped says why there is no figure.
	Skipped string `json:"skipped,omitempty"`
}

var benchmarks = []struct {
	name string
	run  func(*suite, context.Context) error
}{
	{"memory", (*suite).memory}, // first, while the process is still small
	{"ram", (*suite).fromRAM},
	{"small", (*suite).smallGroups},
	{"warm", (*suite).warmLoad},
	{"overlap", (*suite).overlap},
	{"wake", (*suite).wake},
	{"packed", (*suite).packed},
	{"fp8", (*suite).packedFP8},
	{"watched", (*suite).watched},
	{"acquire", (*suite).acquire},
	{"cold", (*suite).coldLoad},
}

// Names lists the benchmarks.
func Names() (names []string) {
	for _, b := range benchmarks {
		names = append(names, b.name)
	}
	return names
}

type suite struct {
	Options
	info   *tiered.Info
	stream vram.StreamID
	link   *probe.Link
	groups []tiered.Group // while the model is to be loaded in these
	packs  string         // the cache folder, while stores are to pack
	socket string         // while stores are to listen
	report Report
}

// Run runs the benchmarks.
func Run(ctx context.Context, opts Options) (_ *Report, err error) {
	device := opts.Device.Info()
	if device.Host {
		return nil, errors.New("the benchmarks measure a link, and the device none has none; use a GPU, or the device sim for a dry run")
	}
	for _, name := range opts.Only {
		if !slices.Contains(Names(), name) {
			return nil, fmt.Errorf("there is no benchmark %q; choose from %s", name, strings.Join(Names(), ", "))
		}
	}
	s := &suite{Options: opts}
	s.Rounds = max(cmp.Or(s.Rounds, 5), 1)
	if s.info, err = tiered.InspectWith(ctx, opts.Path, tiered.Options{CacheDir: opts.CacheDir, CacheSize: opts.CacheSize}); err != nil {
		return nil, err
	}
	s.report = Report{device.Name, device.Model, runtime.GOMAXPROCS(0), s.info.Name, s.info.Bytes, s.Rounds, nil}
	if s.stream, err = s.Device.NewStream(); err != nil {
		return nil, err
	}
	defer func() {
		if err = errors.Join(err, s.Device.DestroyStream(s.stream)); s.link != nil {
			err = errors.Join(err, s.link.Close())
		}
	}()
	if err := s.pull(ctx); err != nil {
		return nil, err
	}
	for _, b := range benchmarks {
		if len(opts.Only) > 0 && !slices.Contains(opts.Only, b.name) || !s.canRun(b.name) {
			continue
		}
		if opts.Progress != nil {
			opts.Progress(b.name)
		}
		if err := b.run(s, ctx); err != nil {
			return nil, fmt.Errorf("benchmark %s: %w", b.name, err)
		}
	}
	return &s.report, nil
}

const (
	gigabyte = 1e9
	mebibyte = 1 << 20
	// onePinnedCopy names the link's limit.
	onePinnedCopy = "one large pinned copy"
)

// linkSpeed returns the link's GB/s at this moment.
func (s *suite) linkSpeed() (speed float64, err error) {
	if s.link == nil {
		if s.link, err = probe.NewLink(s.Device, min(max(s.info.Bytes, mebibyte), 1<<30)); err != nil {
			return 0, err
		}
	}
	speed, err = s.link.Speed()
	return speed / gigabyte, err
}

// contender is a figure to measure beside a limit.
type contender struct {
	Result
	measure func() (float64, error)
}

// compare measures the limit and then the value in each round, and adds the result.
func (s *suite) compare(r Result, limit, value func() (float64, error)) error {
	return s.compareAll(limit, contender{r, value})
}

func (s *suite) compareAll(limit func() (float64, error), contenders ...contender) error {
	var limits []float64
	values, ratios := make([][]float64, len(contenders)), make([][]float64, len(contenders))
	for range s.Rounds {
		l, err := limit()
		if err != nil {
			return err
		}
		limits = append(limits, l)
		for i, c := range contenders {
			v, err := c.measure()
			if err != nil {
				return err
			}
			values[i], ratios[i] = append(values[i], v), append(ratios[i], v/l)
		}
	}
	for i, c := range contenders {
		c.Value, c.Limit, c.Ratio = median(values[i]), median(limits), median(ratios[i])
		c.Low, c.High = slices.Min(ratios[i]), slices.Max(ratios[i])
		s.add(c.Result)
	}
	return nil
}

func (s *suite) add(r Result) { s.report.Results = append(s.report.Results, r) }

// bounded adds a figure that was measured once, beside its bound.
func (s *suite) bounded(name, unit string, value float64, against string, limit float64) {
	ratio := value / limit
	s.add(Result{Name: name, Unit: unit, Value: value, Against: against, Limit: limit, Ratio: ratio, Low: ratio, High: ratio})
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[len(sorted)/2] + sorted[(len(sorted)-1)/2]) / 2
}
