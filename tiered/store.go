package tiered

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/trace"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Store holds models under one pair of budgets. It is safe for concurrent use.
//
// One lock covers every decision, and nothing slow happens under it: decisions
// only set room aside, and goroutines then move the bytes.
type Store struct {
	opts        Options
	dev         vram.Device
	closeDevice func() error
	counters    *stats.Counters
	stopLogging func()
	cache       *nvme.Cache
	placer      placer

	control   *control.Server // nil without a socket
	borrowers borrowerSet
	shelf     shelf

	// The top tier is the one that leases point into: VRAM, or RAM with the device none.
	topTier stats.Tier
	top     *stats.Memory
	pool    *vram.Pool
	ram     *ramcache.Cache // nil when RAM is the top tier
	pipe    *pipeline.Pipeline

	decodeScratch int64         // of the top tier's budget
	packTurn      chan struct{} // held by the model that is being packed in the background

	alive  context.Context // ends when the device is lost
	ctx    context.Context // ends then too, or when Close begins
	cancel context.CancelCauseFunc
	calls  sync.WaitGroup // loads, drafts, and acquires that have to wait

	closing struct {
		sync.Mutex
		freed bool
	}

	mu     sync.Mutex // guards the rest
	closed bool
	policy *prefetch.Policy
	trace  recorder

	models     []*Model
	abandoned  []*Model // failed loads whose addresses could not be freed
	nextKey    ramcache.Key
	pinned     map[*block]struct{}
	pinChanges uint64

	consumers    []*Consumer
	lastConsumer int
	waiters      []*waiter // oldest first
	grants       uint64    // so far
	keptOut      bool      // clients may be keeping leases

	loads         map[*load]struct{} // not yet queued in full
	firstLoads    int                // under way, if packing
	lastFirstLoad time.Time
	shares        ramShares
}

// Open opens a store. It takes memory only as weights are acquired.
func Open(opts Options) (*Store, error) {
	dev, closeDevice, err := opts.openDevice()
	if err != nil {
		return nil, err
	}
	if err := opts.complete(dev); err != nil {
		return nil, errors.Join(err, closeDevice())
	}
	c := stats.New(opts.Logger)
	c.SetDevice(dev.Info().Name)
	s := &Store{
		opts: opts, dev: dev, closeDevice: closeDevice, counters: c, stopLogging: func() {},
		topTier: stats.RAM, top: &c.RAM,
		loads: map[*load]struct{}{}, pinned: map[*block]struct{}{},
	}
	s.placer, s.shelf.turns = local{s}, map[string]chan struct{}{}
	c.RAM.SetBudget(opts.RAM)
	if !dev.Info().Host {
		s.topTier, s.top = stats.VRAM, &c.VRAM
		c.VRAM.SetBudget(opts.VRAM)
		if s.ram, err = ramcache.New(opts.RAM, dev, c); err != nil {
			return nil, errors.Join(err, closeDevice())
		}
	}
	s.cache = nvme.NewCache(opts.cache(), c)
	s.pool = vram.NewPool(dev, s.top, c)
	s.pipe = pipeline.New(dev, s.ram, c)
	s.policy = prefetch.New(s.policyBudget(), tiers{s})
	s.shareRAM()
	s.watchHealth()
	if opts.Pack {
		if err := s.enablePacking(); err != nil {
			return nil, errors.Join(err, s.Close())
		}
		s.policy.RAMCost = ramCost
		s.policy.SetBudget(s.policyBudget())
	}
	if opts.Trace != nil {
		s.trace.w = trace.NewWriter(opts.Trace)
	}
	if opts.LogEvery > 0 {
		s.stopLogging = stats.StartLogger(c, opts.Logger, opts.LogEvery)
	}
	if opts.Socket != "" {
		if err := s.listen(opts.Socket); err != nil {
			return nil, errors.Join(err, s.Close())
		}
	}
	return s, nil
}

// Device returns the device in use, for a program that needs streams or
// buffers and has no CUDA binding of its own.
func (s *Store) Device() vram.Device { return s.dev }

// Close refuses further calls, waits for queued work and frees everything.
// While leases are out it frees nothing and names them in an [ErrLeased];
// they stay valid, and Close can be called again after their release.
func (s *Store) Close() error {
	s.closing.Lock()
	defer s.closing.Unlock()
	if s.closing.freed {
		return nil
	}
	s.mu.Lock()
	s.closed = true
	s.serve()
	s.mu.Unlock()
	s.cancel(errStoreClosed)
	s.calls.Wait()
	s.awaitKept(context.Background())

	s.mu.Lock()
	err := s.leasedError("the store", func(*Lease) bool { return true })
	consumers, models := slices.Clone(s.consumers), slices.Clone(s.models)
	s.mu.Unlock()
	if err != nil {
		return err
	}
	err = s.control.Close() // only now, so that tierctl can show who keeps the store open
	s.endBorrowers()
	for _, c := range consumers {
		err = errors.Join(err, c.Close())
	}
	for _, m := range models {
		err = errors.Join(err, m.Unload(context.Background()))
	}
	for _, m := range s.abandoned {
		err = errors.Join(err, m.unreserve())
	}
	err = errors.Join(err, s.placer.close())
	err = errors.Join(err, s.pipe.Close(), s.pool.SetAside(-s.decodeScratch))
	if s.ram != nil {
		err = errors.Join(err, unlessLost(s.ram.Close()))
	}
	s.stopLogging()
	err = errors.Join(err, s.stopRecording(nil))
	s.closing.freed = true
	return errors.Join(err, s.closeDevice())
}

// enter counts a call that Close must wait for.
func (s *Store) enter() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.usable(); err != nil {
		return err
	}
	s.calls.Add(1)
	return nil
}

// usable is called with s.mu held.
func (s *Store) usable() error {
	if s.closed {
		return errStoreClosed
	}
	if err := s.lost(); err != nil {
		return err
	}
	return s.placer.gone()
}
