package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/monitor"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/tiered"
)

// drainPoll is how often a draining server looks whether the leases have ended.
const drainPoll = 20 * time.Millisecond

func serveCommand(con *console) *cobra.Command {
	var flags serveFlags
	cmd := &cobra.Command{
		Use:   "serve [PATH...]",
		Short: "Run a store as a daemon",
		Long: `Serve opens a store and its control socket, loads the models, and runs until
SIGTERM or Ctrl-C. A flag that is left out is taken from the environment
(--log-stats from TIERSTORE_LOG_STATS), and else from the config file.`,
		Example: "  tierctl serve /models/llama --vram 20GiB --warm --metrics 127.0.0.1:9464\n  tierctl serve --config /etc/tierstore/tierstore.toml",
		RunE: func(cmd *cobra.Command, paths []string) error {
			if err := flags.complete(cmd, paths); err != nil {
				return usageError{err}
			}
			con.jsonLog = flags.jsonLog
			return flags.withStore(con, func(store *tiered.Store) error {
				if err := flags.serve(cmd.Context(), con.logger(), store); err != nil || !con.json {
					return err
				}
				return writeJSON(con.stdout, store.Stats())
			})
		},
	}
	flags.define(cmd)
	return cmd
}

// serve loads the models, waits for ctx to end, and closes the store.
func (f *serveFlags) serve(ctx context.Context, log *slog.Logger, store *tiered.Store) (err error) {
	var web *monitor.Server
	if f.metrics != "" {
		if web, err = monitor.Listen(f.metrics, store, log); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, web.Close()) }()
	}
	enter := func(phase monitor.Phase, attrs ...any) {
		if web != nil {
			web.Enter(phase)
		}
		if err := notifySystemd(phase); err != nil {
			log.Warn("cannot notify systemd", "cause", err)
		}
		log.Info(string(phase), attrs...)
	}

	now := store.Stats()
	enter(monitor.Loading, "socket", f.socket, "device", now.Device, "vram_budget_bytes", now.VRAMBudget, "ram_budget_bytes", now.RAMBudget)
	if err := loadModels(ctx, log, store, f.models); err == nil {
		enter(monitor.Ready)
		<-ctx.Done()
	} else if ctx.Err() == nil {
		return err
	}
	enter(monitor.Draining)
	if err := drain(store, f.drainTimeout); err != nil {
		log.Error("did not stop cleanly", "cause", text.Safe(err.Error()))
		return err
	}
	log.Info("stopped")
	return nil
}

// loadModels reads every header before it moves a weight, so that a wrong path fails at once.
func loadModels(ctx context.Context, log *slog.Logger, store *tiered.Store, configs []modelConfig) error {
	type loaded struct {
		modelConfig
		*tiered.Model
	}
	var models []loaded
	for _, c := range configs {
		model, err := store.LoadWith(ctx, c.path, tiered.LoadOptions{Name: c.name, ForClients: true})
		if err != nil {
			return err
		}
		e := engine{store: store, model: model, info: model.Info()}
		if err := cmp.Or(e.checkFit(), model.SetPriority(int(c.priority))); err != nil {
			return err
		}
		log.Info("loaded", "model", text.Safe(model.Name()), "bytes", e.info.Bytes, "groups", len(e.info.Groups))
		models = append(models, loaded{c, model})
	}
	for _, m := range models {
		if m.pin {
			if err := m.Pin(ctx); err != nil {
				return fmt.Errorf("pinning %q: %w", m.Name(), err)
			}
		}
	}
	// Warming evicts what came before, so the models that matter most come last.
	slices.SortStableFunc(models, func(a, b loaded) int { return cmp.Compare(b.priority, a.priority) })
	for _, m := range slices.Backward(models) {
		if m.warm && !m.pin {
			if err := m.Wake(ctx); err != nil {
				return fmt.Errorf("warming %q: %w", m.Name(), err)
			}
		}
	}
	return nil
}

// drain closes the store, which refuses new work at once, and gives leases so long to end.
func drain(store *tiered.Store, timeout time.Duration) error {
	deadline, poll := time.After(timeout), time.Tick(drainPoll)
	for {
		err := store.Close()
		if !errors.Is(err, tiered.ErrLeased) {
			return err
		}
		select {
		case <-poll:
		case <-deadline:
			return fmt.Errorf("after the --drain-timeout of %v: %w", timeout, err)
		}
	}
}
