package tiered

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/nofork"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// clientRAM gives a client's copies the full staging ring. Nothing else takes any of it.
const clientRAM = 1 << 30

// Connect returns a store whose weights belong to the one that listens at socket,
// by default [DefaultSocket]: `tierctl serve`, or any store with [Options.Socket].
// Leases point at that store's memory, mapped read-only, under its budgets.
//
// Clients that load the same files in the same groups share one copy, which
// outlasts them: Unload and Close only let go of it. Both processes must see the
// files at the same paths. An Acquire returns once its copies have ended.
//
// If the server goes, leases stay valid and other calls give [ErrDisconnected].
// Close the store, and connect again.
func Connect(ctx context.Context, socket string) (*Store, error) {
	return connect(ctx, socket, vram.OpenLike)
}

func connect(ctx context.Context, socket string, openLike func(vram.Info) (vram.Device, error)) (*Store, error) {
	if socket == "" {
		socket = DefaultSocket()
	}
	l := &link{socket: socket, grants: map[uint64]*grant{}, hits: map[uint64]int64{}}
	dialer := control.Dialer{Versions: wire.Versions, Codes: errorCodes, Notices: map[string]func(*control.Message){wire.Recall: l.onRecall}}
	var err error
	if l.conn, err = dialer.Dial(ctx, socket); errors.Is(err, control.ErrNoServer) {
		return nil, fmt.Errorf("%w: %w; start one with `tierctl serve --socket %s`", ErrDisconnected, err, socket)
	} else if err != nil {
		return nil, err
	}
	s, err := l.openStore(ctx, openLike)
	if err != nil {
		l.conn.Close()
		l.lifeline.Close()
		return nil, err
	}
	return s, nil
}

// link is a connected store's way to its server, and its placer.
type link struct {
	socket   string
	conn     *control.Client
	lender   wire.Lender
	lifeline *os.File // the server keeps our memory for as long as this is open
	store    *Store
	work     sync.WaitGroup

	mapping  sync.Mutex
	borrower *vram.Borrower // guarded by mapping; nil until the store is open

	mu        sync.Mutex // after Store.mu
	closed    bool
	grants    map[uint64]*grant
	ending    []*grant // in the order that their uses ended
	lastGrant uint64
	recalls   uint64           // of kept leases, so far
	hits      map[uint64]int64 // by model, not yet reported
	stopHits  func() bool
	lastStats stats.Snapshot
	stopTrace func() error
}

func (l *link) openStore(ctx context.Context, openLike func(vram.Info) (vram.Device, error)) (*Store, error) {
	theirs, ours, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	nofork.Conn(ours)
	l.lifeline = ours
	if err := l.ask(ctx, wire.Borrow, nil, &l.lender, theirs); err != nil {
		return nil, err
	}
	dev, err := openLike(vram.Info{Name: l.lender.Device, UUID: l.lender.UUID, Granule: l.lender.Granule})
	if err != nil {
		return nil, fmt.Errorf("the server at %s uses %s: %w", l.socket, l.lender.Device, err)
	}
	s, err := Open(Options{Backend: dev, VRAM: l.lender.Granule, RAM: clientRAM, CacheDir: l.lender.CacheDir, CacheSize: l.lender.CacheSize})
	if err != nil {
		return nil, errors.Join(err, dev.Close())
	}
	s.placer, s.closeDevice = l, dev.Close
	l.mapping.Lock()
	defer l.mapping.Unlock()
	l.store, l.borrower = s, vram.NewBorrower(dev)
	return s, nil
}

// gone returns an error once the connection has ended.
func (l *link) gone() error {
	if ctx := l.conn.Context(); ctx.Err() != nil {
		return l.explain(context.Cause(ctx))
	}
	return nil
}

func (l *link) call(ctx context.Context, method string, params, result any, files ...*os.File) error {
	return l.explain(l.conn.Call(ctx, method, params, result, files...))
}

// ask is call for what the server answers at once, unless it is stopped.
func (l *link) ask(ctx context.Context, method string, params, result any, files ...*os.File) error {
	return l.explain(l.conn.CallPromptly(ctx, method, params, result, files...))
}

func (l *link) explain(err error) error {
	remote, _ := errors.AsType[*control.Error](err)
	switch {
	case errors.Is(err, control.ErrUnknownMethod):
		return fmt.Errorf("the server at %s is too old to lend weights; upgrade it: %w", l.socket, err)
	case errors.Is(err, ErrDisconnected):
		return fmt.Errorf("the server at %s has gone (%w); leases stay valid, so release them, close this store and connect again", l.socket, err)
	case remote != nil && errors.Is(err, ErrTooLarge):
		var detail struct {
			Tier   string `json:"tier"`
			Budget int64  `json:"budget_bytes"`
			Needed int64  `json:"needed_bytes"`
		}
		if json.Unmarshal(remote.Detail, &detail) == nil {
			return &TooLargeError{Tier: detail.Tier, Budget: detail.Budget, Needed: detail.Needed, message: remote.Message}
		}
	}
	return err
}

// notify drops errors: one means that the connection has ended, which the next call reports.
func (l *link) notify(name string, body any) { _ = l.conn.Notify(name, body) }

func (l *link) close() (err error) {
	l.mu.Lock()
	l.closed = true
	stopTrace := l.stopTrace
	l.mu.Unlock()
	if stopTrace != nil {
		err = stopTrace()
	}
	l.mapping.Lock()
	err = errors.Join(err, l.borrower.Close())
	l.mapping.Unlock()

	// This word spares the server its wait to see whether the process is ending.
	ctx, cancel := context.WithTimeout(context.Background(), keptPatience)
	defer cancel()
	_ = l.call(ctx, wire.Leave, nil, nil)
	l.conn.Close()
	l.work.Wait()
	return errors.Join(err, l.lifeline.Close())
}
