package tiered_test

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/diskfault"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

var (
	soak      = flag.Duration("soak", 0, "run TestModel or TestSoak for this long")
	consumers = flag.Int("consumers", 4, "how many consumers TestModel and TestSoak run at once")
)

// TestModel runs episodes. Each is a store's whole life under random operations.
//
// An episode's seed fixes its configuration and each consumer's random numbers,
// but not how goroutines interleave. So -seed runs that one episode again and again.
func TestModel(t *testing.T) {
	const quickEpisodes = len(modelDevices) * 4
	seed := cmp.Or(*stressSeed, rand.Uint64N(1<<48))
	shelves := map[int64][]*fixture{smallUnit: newShelf(t, smallUnit), largeUnit: newShelf(t, largeUnit)}
	var total tally
	for n, end := 0, time.Now().Add(*soak); time.Now().Before(end) || *soak == 0 && n < quickEpisodes; n++ {
		c := configOf(seed)
		if !t.Run(c.String(), func(t *testing.T) { runEpisode(t, c, shelves[c.unit], &total) }) {
			t.Fatalf("replay with: go test ./tiered -run TestModel -seed %d -consumers %d -soak %v", seed, *consumers, *soak)
		}
		if *stressSeed == 0 {
			seed++
		}
	}
	t.Log(&total)
}

// tally counts how steps ended. A refusal is an error that the step was allowed to give.
type tally struct {
	acquires, faults atomic.Int64

	mu       sync.Mutex
	refusals map[string]int // by kind
}

func (t *tally) refused(kind error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.refusals == nil {
		t.refusals = map[string]int{}
	}
	t.refusals[kind.Error()]++
}

func (t *tally) String() string {
	return fmt.Sprintf("%d acquires, %d injected faults; refusals: %v", t.acquires.Load(), t.faults.Load(), t.refusals)
}

func newShelf(t *testing.T, unit int64) []*fixture {
	return []*fixture{transformer(t, unit, 4, 4), evenLayers(t, 2, 16*unit), gaussian(t, 3, 4*unit)}
}

// Fixtures come in two scales, one for each granule.
const smallUnit, largeUnit = 64 << 10, 256 << 10

var modelDevices = [...]struct {
	name          string
	granule, unit int64
}{{"sim", 64 << 10, smallUnit}, {"none", 64 << 10, smallUnit}, {"sim", 2 << 20, largeUnit}, {"cuda:0", 2 << 20, largeUnit}}

type config struct {
	seed                   uint64
	device                 string
	granule, unit          int64
	connected, pack, roomy bool
	steady                 bool // its budgets never change
	faulty                 bool
	twice                  bool // the store has two such devices
	quota                  bool // its clients have one
	reads                  nvme.Mode
}

// configOf gives consecutive seeds every mix of device, connection and packing.
func configOf(seed uint64) config {
	random, d := rand.New(rand.NewPCG(seed, 0)), modelDevices[seed%uint64(len(modelDevices))]
	mix := seed / uint64(len(modelDevices))
	return config{
		seed: seed, device: d.name, granule: d.granule, unit: d.unit, connected: mix&1 != 0, pack: mix&2 != 0,
		roomy: random.IntN(4) == 0, steady: random.IntN(2) == 0,
		faulty: random.IntN(2) == 0,
		reads:  []nvme.Mode{nvme.Auto, nvme.NoMap, nvme.Buffered}[random.IntN(3)],
		twice:  random.IntN(2) == 0 && d.name != "none", quota: random.IntN(2) == 0 && mix&1 != 0,
	}
}

func (c config) String() string {
	name := fmt.Sprintf("%d,%s,%dKiB,reads=%d", c.seed, c.device, c.granule>>10, c.reads)
	for i, on := range []bool{c.connected, c.pack, c.roomy, c.steady, c.faulty, c.twice, c.quota} {
		if on {
			name += []string{connected, ",packed", ",roomy", ",steady", ",faulty", ",twice", ",quota"}[i]
		}
	}
	return name
}

func (c config) stepsEach() int64 {
	steps := int64(60)
	if *soak > 0 {
		steps = 400
	}
	if c.device == "sim" && c.unit == largeUnit { // the host fills each large granule
		steps /= 5
	}
	return steps
}

func (c config) roomyBudget() int64 { return 128 * c.granule }

// topBudget is for the tier that leases point into.
func (c config) topBudget(random *rand.Rand) int64 {
	if c.roomy && (c.steady || random.IntN(2) == 0) {
		return c.roomyBudget()
	}
	return max(3*c.granule, 8*c.unit) + random.Int64N(24*c.unit)
}

func (c config) ramBudget(random *rand.Rand) int64 {
	if c.device == "none" {
		return c.topBudget(random)
	}
	return leastRAM + random.Int64N(c.unit<<random.IntN(9))
}

// world is one episode: the stores, and what the test knows must be true of them.
type world struct {
	config
	*tally
	devices  []vram.Device
	server   *tiered.Store
	fronts   []*front
	actors   []*actor
	steps    atomic.Int64 // left in this round
	faulting atomic.Bool
	closing  atomic.Bool

	firmBegun, firmEnded atomic.Int64 // schedules and tables that do not yield
}

// front is a store that consumers use: the server as one device sees it, or one of its clients.
type front struct {
	*tiered.Store
	loader *tiered.Store            // itself, or the whole server
	models []atomic.Pointer[loaded] // by fixture; nil while unloaded
	leases atomic.Int64
}

// loaded is one Load of a fixture. Counts of leases here never exceed the store's own.
type loaded struct {
	*tiered.Model
	*fixture
	groups    []tiered.GroupInfo
	leases    atomic.Int64
	unloading atomic.Int64 // calls of Unload that have begun and were not refused
}

func runEpisode(t *testing.T, c config, shelf []*fixture, total *tally) {
	w := newWorld(t, c, shelf, total)
	defer w.watch("the episode", 10*hangAfter).Stop()
	w.play(t, c.stepsEach(), true)
	w.close(t)
}

func newWorld(t *testing.T, c config, shelf []*fixture, total *tally) *world {
	w, random := &world{config: c, tally: total}, rand.New(rand.NewPCG(c.seed, 1))
	opts := tiered.Options{VRAM: c.topBudget(random), RAM: c.ramBudget(random), Reads: c.reads, Pack: c.pack, CacheDir: t.TempDir()}
	if w.openDevice(t, opts.VRAM); c.twice {
		w.openDevice(t, opts.VRAM)
	}
	if c.quota {
		opts.ClientVRAM = max(3*c.granule, 6*c.unit) + random.Int64N(24*c.unit)
	}
	t.Cleanup(diskfault.Inject(opts.CacheDir, w.diskFault))
	for _, f := range shelf {
		t.Cleanup(diskfault.Inject(f.path, w.diskFault))
	}
	if c.connected {
		opts.Socket = shortSocket(t)
	}
	var err error
	w.server, err = tiered.OpenOn(opts, w.devices...)
	noError(t, err)
	w.openFronts(t, opts.Socket, len(shelf), random.IntN(2) == 0)
	for i := range *consumers {
		w.actors = append(w.actors, w.newActor(t, i, shelf))
	}
	return w
}

// openFronts makes one for each device, or for each of two clients and more. Views may have their models between them.
func (w *world) openFronts(t *testing.T, socket string, fixtures int, shared bool) {
	names, models := w.server.Devices(), make([]atomic.Pointer[loaded], fixtures)
	if w.connected {
		names = append(names, names[0])
	}
	for _, name := range names {
		view, err := w.server.On(name)
		noError(t, err)
		f := &front{Store: view, loader: w.server, models: models}
		if w.connected {
			f.Store, err = tiered.ConnectOn(t.Context(), socket, name, view.Device())
			noError(t, err)
			t.Cleanup(func() { noError(t, f.Close()) })
		}
		if w.connected || !shared {
			f.loader, f.models = f.Store, make([]atomic.Pointer[loaded], fixtures)
		}
		w.fronts = append(w.fronts, f)
	}
}

// play has the consumers take their steps. In the last round, one of them closes a store under the others.
func (w *world) play(t *testing.T, stepsEach int64, last bool) {
	w.steps.Store(stepsEach * int64(len(w.actors)))
	w.faulting.Store(w.faulty)
	defer w.faulting.Store(false)
	group, ctx := errgroup.WithContext(t.Context())
	for _, a := range w.actors {
		group.Go(func() error { return a.run(ctx, last) })
	}
	if err := group.Wait(); err != nil {
		t.Error(err)
	}
}

func (w *world) close(t *testing.T) {
	defer w.watch("closing", hangAfter).Stop()
	for _, f := range w.fronts {
		noError(t, f.Close())
	}
	noError(t, w.server.Close())
	s := w.server.Stats()
	if s.VRAMUsed|s.VRAMLeased|s.VRAMPinned|s.VRAMReserved|s.RAMUsed|s.RAMLeased|s.RAMPinned|s.RAMReserved != 0 {
		t.Errorf("held after Close: %v", s)
	}
	if w.steady && (s.VRAMPeak > s.VRAMBudget || s.RAMPeak > s.RAMBudget) {
		t.Errorf("over budget: %v", s)
	}
}

// openDevice gives a simulator no memory beyond a steady budget and the consumers' own, so that an overdraft fails.
func (w *world) openDevice(t *testing.T, budget int64) {
	if w.device == "sim" {
		opts := vram.SimOptions{Granule: w.granule, Fault: w.fault}
		if w.steady {
			opts.Memory = budget + int64(*consumers)*w.granule
		}
		w.devices = append(w.devices, newSim(t, opts))
		return
	}
	dev, err := vram.Open(w.device)
	if errors.Is(err, vram.ErrNoDevice) {
		t.Skip(err)
	}
	noError(t, err)
	w.devices = append(w.devices, faultyDevice{dev, w.fault})
	t.Cleanup(func() { noError(t, dev.Close()) })
}

// fault spares the calls that the test makes itself.
func (w *world) fault(call string) error {
	switch call {
	case "Reserve", "Unreserve", "Create", "Destroy", "Map", "Unmap", "Pin", "NewStream", "NewEvent", "Record", "Wait", "Time", "Upload":
		return w.failOneIn(300)
	case "Await": // three in a row rightly lose the device
		return w.failOneIn(10_000)
	}
	return nil
}

// diskFault is rarer, as one load makes many calls.
func (w *world) diskFault(string) error { return w.failOneIn(1000) }

func (w *world) failOneIn(n int) error {
	if !w.faulting.Load() || rand.IntN(n) > 0 {
		return nil
	}
	w.faults.Add(1)
	return errInjected
}
