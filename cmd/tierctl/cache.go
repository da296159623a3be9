package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
)

// command completes cmd as one that works on the cache folder and prints a report.
func (f *cacheFlags) command(con *console, cmd *cobra.Command, run func(context.Context, *nvme.Cache) (report, error)) *cobra.Command {
	f.define(cmd)
	cmd.Args = noArgs
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		opts, err := f.options()
		if err != nil {
			return err
		}
		opts.Logger = con.logger()
		r, err := run(cmd.Context(), nvme.NewCache(opts, stats.New(nil)))
		if err != nil {
			return err
		}
		return con.print(r)
	}
	return cmd
}

func cacheCommand(con *console) *cobra.Command {
	var flags cacheFlags
	list := func(ctx context.Context, cache *nvme.Cache) (report, error) { return listCache(ctx, con, cache) }
	cmd := flags.command(con, &cobra.Command{
		Use:   "cache",
		Short: "List, verify or prune the cache folder",
		Long: `The cache folder holds weights that were converted or published. With no
command, cache lists them. All of this is safe while other processes use the folder.`,
		Example: "  tierctl cache\n  tierctl cache prune --cache-size 100GiB",
	}, list)
	cmd.AddCommand(
		flags.command(con, &cobra.Command{Use: "list", Short: "List the entries, the most recently used first"}, list),
		flags.command(con, &cobra.Command{
			Use:   "verify",
			Short: "Check every byte, and remove what is damaged",
			Long: `Verify checks every byte against its checksum. It removes damaged entries, so that
they are made again, and exits with 1 if it found any.`,
		}, func(ctx context.Context, cache *nvme.Cache) (report, error) { return verifyCache(ctx, con, cache) }),
		flags.command(con, &cobra.Command{
			Use:   "prune",
			Short: "Remove the entries that are not in use",
			Long: `Prune removes what killed writers left, and every entry that no process has open.
With --cache-size it removes only the least recently used, down to that size.`,
		}, func(ctx context.Context, cache *nvme.Cache) (report, error) { return pruneCache(ctx, cache, &flags) }),
	)
	return cmd
}

type cacheListing struct{ *nvme.Listing }

func listCache(ctx context.Context, con *console, cache *nvme.Cache) (report, error) {
	list, err := cache.List(ctx)
	if err != nil {
		return nil, err
	}
	for _, e := range list.Entries {
		if e.Problem != "" {
			con.warn(e.Problem)
		}
	}
	return cacheListing{list}, nil
}

func (r cacheListing) render(p *page) {
	p.linef("Folder  %s", r.Dir)
	p.linef("Holds   %s of %s, in %s", size.Format(r.Bytes), size.Format(r.Limit), count(len(r.Entries), "entry"))
	if r.DraftBytes > 0 {
		p.linef("Drafts  %s of that is being written, or was left by a killed writer", size.Format(r.DraftBytes))
	}
	if len(r.Entries) == 0 {
		return
	}
	rows := [][]string{{"KIND", "SIZE", "LAST USED", "KEY"}}
	for _, e := range r.Entries {
		row := []string{e.Kind, size.Format(e.Bytes), humanize.Time(e.LastUsed), e.Key}
		if e.Problem != "" {
			row[0], row[3] = "?", "("+filepath.Base(e.Path)+")"
		} else if e.InUse {
			row[2] = "in use"
		}
		rows = append(rows, row)
	}
	p.table("lrll", rows)
}

type cacheVerified struct {
	Dir     string `json:"dir"`
	Entries int    `json:"verified_entries"`
	Bytes   int64  `json:"verified_bytes"`
}

func verifyCache(ctx context.Context, con *console, cache *nvme.Cache) (report, error) {
	list, err := cache.List(ctx)
	if err != nil {
		return nil, err
	}
	bar := con.progress("verifying", list.Bytes-list.DraftBytes)
	defer bar.end()
	r, failed := cacheVerified{Dir: list.Dir}, 0
	for _, e := range list.Entries {
		switch err := cache.Verify(ctx, e, bar.add); {
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case err == nil:
			r.Entries, r.Bytes = r.Entries+1, r.Bytes+e.Bytes
		case errors.Is(err, nvme.ErrNoEntry): // evicted meanwhile
		case errors.Is(err, nvme.ErrCacheVersion):
			con.warn(err.Error())
		case e.Problem != "":
			failed++
			con.notef("%v", err)
		default:
			failed++
			con.notef("%s %q: %v", e.Kind, e.Key, err)
		}
	}
	if failed > 0 {
		return nil, fmt.Errorf("%d of %s failed the check", failed, count(len(list.Entries), "entry"))
	}
	return r, nil
}

func (r cacheVerified) render(p *page) {
	p.linef("Verified %s, %s, in %s: no damage.", count(r.Entries, "entry"), size.Format(r.Bytes), r.Dir)
}

type cachePruned struct {
	Dir string `json:"dir"`
	nvme.Pruned
	Left      int   `json:"left_entries"`
	LeftBytes int64 `json:"left_bytes"`
}

func pruneCache(ctx context.Context, cache *nvme.Cache, flags *cacheFlags) (report, error) {
	opts, err := flags.options()
	if err != nil {
		return nil, err
	}
	pruned, err := cache.Prune(ctx, opts.Limit)
	if err != nil {
		return nil, err
	}
	left, err := cache.List(ctx)
	if err != nil {
		return nil, err
	}
	return cachePruned{left.Dir, pruned, len(left.Entries), left.Bytes}, nil
}

func (r cachePruned) render(p *page) {
	p.linef("Folder   %s", r.Dir)
	p.linef("Removed  %s and %s, %s", count(r.Entries, "entry"), count(r.Drafts, "abandoned draft"), size.Format(r.Bytes))
	p.linef("Left     %s, %s", count(r.Left, "entry"), size.Format(r.LeftBytes))
}
