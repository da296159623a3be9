package nvme

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/size"
)

// DiskSize returns the size of the disk that the folder is on, or will be.
func (c *Cache) DiskSize() (int64, error) {
	total, _, err := c.disk()
	return total, err
}

func (c *Cache) disk() (total, free int64, err error) {
	if c.homeless != nil {
		return 0, 0, writeError(c.homeless)
	}
	var fs unix.Statfs_t
	dir := c.opts.Dir
	statfs := func() error { return unix.Statfs(dir, &fs) }
	for err = onPath("statfs", dir, statfs); absent(err) && dir != "/"; err = onPath("statfs", dir, statfs) {
		dir = filepath.Dir(dir)
	}
	if err != nil {
		return 0, 0, writeError(err)
	}
	bytes := func(blocks uint64) int64 { return int64(math.Min(float64(blocks)*float64(fs.Frsize), maxPayload)) }
	return bytes(fs.Blocks), bytes(fs.Bavail), nil
}

// limit returns the most that the folder may hold, given what it holds now.
func (c *Cache) limit(used int64) (int64, error) {
	total, free, err := c.disk()
	return limitOn(c.opts.Limit, total, free+used), err
}

// limitOn fits the wanted limit, or the default, to a disk where other files leave so much room.
func limitOn(wanted, total, room int64) int64 {
	if total == 0 { // ramfs, a tmpfs without a size and some FUSE filesystems do not tell
		return wanted
	}
	if wanted == 0 {
		return min(total/2, room/5*4)
	}
	margin := min(total/20, 1<<30)
	return max(min(wanted, room-margin), 0)
}

// reserve makes room for cost more bytes, and counts them. If it cannot, it evicts nothing.
func (l *ledger) reserve(cost int64) error {
	// A scan is repeated only once the last one's victims are used up, which spreads its price over them.
	for stale := l.scans > 0 && l.used >= 0; ; stale = false {
		if !stale {
			if err := l.recount(); err != nil {
				return err
			}
			l.sweep()
		}
		limit, err := l.limit(l.used)
		switch {
		case err != nil:
			return err
		case l.shrinkTo(limit - cost):
			l.used += cost
			return l.save()
		case !stale && l.stuck != nil:
			return l.stuck
		case !stale:
			return l.fullError(cost, limit)
		}
	}
}

// shrinkTo reports whether the folder could be brought down to keep bytes.
func (l *ledger) shrinkTo(keep int64) bool {
	if l.used > keep {
		l.sweep()
	}
	could := l.used
	for _, f := range l.victims {
		if could <= keep {
			break
		}
		if ifEvictable(f, func() bool { return true }) {
			could -= f.cost
		}
	}
	if could > keep {
		return false
	}
	l.evictTo(keep)
	return l.used <= keep
}

// evictTo removes entries until keep bytes are left or none can go, and returns how many it removed.
func (l *ledger) evictTo(keep int64) (evicted int) {
	for ; l.used > keep && len(l.victims) > 0; l.victims = l.victims[1:] {
		if f := l.victims[0]; ifEvictable(f, func() bool { return l.unlink(f) == nil }) {
			evicted++
		}
	}
	return evicted
}

// ifEvictable is ifIdle for an entry that is of no newer format, and has not been used since it was listed.
func ifEvictable(f cacheFile, do func() bool) bool {
	return ifIdle(f.path, func(file *os.File) bool {
		now, _ := statFile(f.path)
		return now == f && !errors.Is(checkVersion(file, f.path), ErrCacheVersion) && do()
	})
}

// sweep removes the drafts of writers that died, and returns how many.
func (l *ledger) sweep() (swept int) {
	drafts, _ := l.listFiles(draftsName, draftPattern) // a scan reports this failure
	for _, f := range drafts {
		if ifIdle(f.path, func(*os.File) bool { return l.unlink(f) == nil }) {
			swept++
		}
	}
	return swept
}

func (l *ledger) fullError(cost, limit int64) error {
	remedy := "raise the cache-size option to " + size.FormatUp(l.used+cost)
	if limit != l.opts.Limit {
		remedy = "free some of the disk"
		if l.opts.Limit == 0 {
			remedy += ", set the cache-size option"
		}
	}
	held := ""
	if ledgerCost+cost <= limit {
		held, remedy = ", and too much of that is in use", "unload models that use it, "+remedy
	}
	return fmt.Errorf("%w: an entry needs %s, but %s may hold %s%s; %s, or %s",
		ErrCacheFull, size.Format(cost), l.opts.Dir, size.Format(limit), held, remedy, chooseFolder)
}
