package nvme

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/home"
	"github.com/tierstore/tierstore/stats"
)

var (
	// ErrNoEntry is returned by [Cache.Open] for an entry that is absent, was evicted or was
	// found damaged. In the last case the error is an [ErrDamaged] too.
	ErrNoEntry = errors.New("no such entry")
	// ErrDamaged is returned by an entry that fails a check. It is removed, unless the folder is read-only.
	ErrDamaged = errors.New("damaged cache entry")
	// ErrCacheFull is returned when eviction cannot make room for an entry.
	ErrCacheFull = errors.New("the cache folder is full")
	// ErrCacheUnwritable is returned when the folder cannot be made or changed.
	ErrCacheUnwritable = errors.New("the cache folder cannot be written")
	// ErrCacheVersion is returned for an entry in a newer format, which is never read, replaced or removed.
	ErrCacheVersion = errors.New("cache entry of a newer format")
)

// CacheOptions shape a cache folder. The zero value works.
type CacheOptions struct {
	// Dir defaults to $TIERSTORE_CACHE_DIR, and else to tierstore in [os.UserCacheDir].
	Dir string
	// Limit is the most bytes that the folder may hold, drafts included. The default is
	// half of the disk, or four fifths of what other files leave free if that is less.
	Limit int64
	// Mode says how entries are read.
	Mode Mode
	// Logger hears of long waits for other processes. The default is none.
	Logger *slog.Logger
}

// Cache is a folder of immutable, checksummed files, each found by a kind and
// a key, under a size limit. It is safe for concurrent use, also by several processes.
//
// Whoever has an entry or a draft open holds a shared flock on it, and eviction
// needs an exclusive one. Names come and go only under the lock of the ledger.
// The kernel drops the locks of a process that dies, so none is ever stale. One
// that is stopped keeps them, so a wait lasts only while the holder makes progress.
type Cache struct {
	opts     CacheOptions
	homeless error // why there is no Dir
	counters *stats.Counters
	writer   string // marks its drafts

	patience   time.Duration
	mentioned  sync.Map      // when each wait was last logged
	metStall   atomic.Bool   // the holder of some key has made no progress
	stuckEntry atomic.Uint64 // the inode of the last entry that could not be held

	// turn admits one goroutine at a time to the ledger, and guards the rest.
	turn         chan struct{}
	victims      []cacheFile // what is left of the last scan, least recently used first
	scans        int
	ledgerHolder vigil // outlasts a wait, so that a stopped holder is waited for once
}

// NewCache returns the cache in a folder, which is made when it is first
// written to. Reads are counted in c. A Cache needs no closing.
func NewCache(opts CacheOptions, c *stats.Counters) *Cache {
	opts.Logger = cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	cache := &Cache{opts: opts, counters: c, writer: randomHex(draftField), patience: defaultPatience, turn: make(chan struct{}, 1)}
	cache.opts.Dir, cache.homeless = cacheDir(opts.Dir)
	return cache
}

func cacheDir(dir string) (string, error) {
	if dir = cmp.Or(dir, os.Getenv("TIERSTORE_CACHE_DIR")); dir != "" {
		dir, err := home.Expand(dir)
		if err != nil {
			return "", err
		}
		return filepath.Abs(dir)
	}
	parent, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	return filepath.Abs(filepath.Join(parent, "tierstore"))
}

// Dir returns the folder's absolute path, or "" if none was given and there is no default.
func (c *Cache) Dir() string { return c.opts.Dir }

// These are the only names that a Cache makes, and so the only ones that it removes.
const (
	ledgerName = "tierstore.ledger"
	draftsName = "tierstore.drafts"
)

var (
	entryPattern = regexp.MustCompile(`^[0-9a-f]{32}\.entry$`)
	draftPattern = regexp.MustCompile(`^[0-9a-f]{32}\.draft$`)
)

func keyHash(kind, key string) [sha256.Size]byte {
	return sha256.Sum256(fmt.Appendf(nil, "%d:%s%s", len(kind), kind, key))
}

func entryName(kind, key string) string {
	hash := keyHash(kind, key)
	return fmt.Sprintf("%x.entry", hash[:16])
}

func (c *Cache) path(name ...string) string {
	return filepath.Join(c.opts.Dir, filepath.Join(name...))
}

const chooseFolder = "choose another folder with TIERSTORE_CACHE_DIR or the cache-dir option"

// writeError gives the kind of a failure to write, and its remedy.
func writeError(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.ENOSPC), errors.Is(err, unix.EDQUOT), errors.Is(err, unix.EFBIG):
		return fmt.Errorf("%w: %w; free some of the disk, run `tierctl cache prune`, or %s", ErrCacheFull, err, chooseFolder)
	}
	return fmt.Errorf("%w: %w; make it writable, or %s", ErrCacheUnwritable, err, chooseFolder)
}

// absent reports whether err says that nothing is at a path.
func absent(err error) bool { return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) }

// despiteDeletion runs do again if the folder, which may be deleted at any time, vanished under it.
func despiteDeletion(do func() error) (err error) {
	const tries = 8
	for range tries {
		if err = do(); !errors.Is(err, unix.ENOENT) {
			break
		}
	}
	return err
}
