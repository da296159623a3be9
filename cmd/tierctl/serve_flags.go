package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/tiered"
)

// serveFlags shape a daemon.
type serveFlags struct {
	storeFlags
	config       string
	metrics      string
	jsonLog      bool
	drainTimeout time.Duration
	each         modelConfig // what a model has unless its table says otherwise
	models       []modelConfig
}

func (f *serveFlags) define(cmd *cobra.Command) {
	f.storeFlags.define(cmd)
	f.drainTimeout = 30 * time.Second
	cmd.Flags().StringVar(&f.config, "config", "", "read settings and models from this TOML `FILE`")
	cmd.Flags().BoolVar(&f.each.warm, "warm", false, "bring as much of each model as fits to the top tier before reporting ready")
	cmd.Flags().BoolVar(&f.each.pin, "pin", false, "keep each model whole in the top tier")
	defineSocket(cmd, &f.socket)
	cmd.Flags().StringVar(&f.socketGroup, "socket-group", "", "let the members of this `GROUP` use the socket too")
	define(cmd, &f.clientVRAM, settings.ParseBudget, "client-vram SIZE", "the most that one client may lease and pin, such as 8GiB, or 25% of the smallest device (default no limit)")
	defineMetrics(cmd, &f.metrics)
	defineLogStats(cmd, &f.logEvery)
	define(cmd, &f.jsonLog, parseLogFormat, "log-format FORMAT", "text or json (default text)", "text", "json")
	define(cmd, &f.drainTimeout, parseDuration, "drain-timeout DURATION", "how long to wait for leases when told to stop (default 30s)")
}

// complete adds what the environment and the config file say to the command line.
func (f *serveFlags) complete(cmd *cobra.Command, paths []string) error {
	s := settingsOf(cmd.LocalFlags())
	if err := s.applyEnvironment(); err != nil {
		return err
	}
	if f.config != "" {
		if err := f.readConfig(s); err != nil {
			return fmt.Errorf("config file %s: %w", f.config, err)
		}
	}
	for _, path := range paths {
		m := f.each
		m.path = path
		f.models = append(f.models, m)
	}
	f.socket = cmp.Or(f.socket, tiered.DefaultSocket())
	return nil
}

func (f *serveFlags) readConfig(s flagSettings) error {
	tables, err := s.applyFile(f.config)
	if err != nil {
		return err
	}
	for i, table := range tables {
		m, err := s.parseModel(f.each, table)
		if err != nil {
			return fmt.Errorf("model %d: %w", i+1, err)
		}
		f.models = append(f.models, m)
	}
	return nil
}

func defineMetrics(cmd *cobra.Command, dst *string) {
	define(cmd, dst, parseAddress, "metrics ADDRESS", "serve /metrics, /snapshot, /healthz and /readyz here, such as 127.0.0.1:9464 (default off)")
}

// parseAddress takes "off" so that a flag can undo what a config file asks for.
func parseAddress(text string) (string, error) {
	if text == "off" {
		return "", nil
	}
	_, port, splitErr := net.SplitHostPort(text)
	if _, err := strconv.ParseUint(port, 10, 16); err != nil || splitErr != nil {
		return "", errors.New("use HOST:PORT, such as 127.0.0.1:9464; :9464 for every interface; or off")
	}
	return text, nil
}

func parseLogFormat(text string) (isJSON bool, err error) {
	if text != "text" && text != "json" {
		return false, errors.New("use text or json")
	}
	return text == "json", nil
}
