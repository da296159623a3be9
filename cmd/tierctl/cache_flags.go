package main

import (
	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
)

// cacheFlags choose the cache folder. The zero value gives the defaults.
type cacheFlags struct {
	dir   string
	limit size.Size
}

func (f *cacheFlags) define(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.dir, "cache-dir", "", "the cache `FOLDER` (default $TIERSTORE_CACHE_DIR, else ~/.cache/tierstore)")
	define(cmd, &f.limit, settings.ParseBudget, "cache-size SIZE", "limit of the cache folder, such as 500GiB, or 20% of its disk (default up to 50%)")
}

func (f *cacheFlags) options() (nvme.CacheOptions, error) {
	r, err := settings.Written{CacheDir: f.dir, CacheSize: f.limit}.Resolve(nil)
	return nvme.CacheOptions{Dir: r.CacheDir, Limit: r.CacheSize}, err
}

// reading returns how a command without a store reads a checkpoint.
func (f *cacheFlags) reading(con *console) (remote.Options, error) {
	cache, err := f.options()
	return remote.Options{Cache: cache, Counters: stats.New(nil), Logger: con.logger()}, err
}
