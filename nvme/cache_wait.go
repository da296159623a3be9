package nvme

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// defaultPatience is how long the holder of a lock may show no progress.
	defaultPatience = 10 * time.Second
	// briefPatience is for a lock that is held only for a moment, and that one can do without.
	briefPatience = time.Second
	// mentionAfter is how long a wait lasts before it is logged, and mentionEvery keeps that from recurring.
	mentionAfter, mentionEvery = 2 * time.Second, time.Minute

	firstPause, longestPause = 50 * time.Microsecond, 25 * time.Millisecond

	goingOn = "no longer waiting for a process that makes no progress"
)

// errNeedless ends a wait for a lock that the waiter will do without.
var errNeedless = errors.New("the lock is not worth waiting for")

// await takes a lock with try, unless ctx or giveUp ends the wait. It polls,
// since the kernel's own wait cannot be ended, and a stopped holder never lets go.
func (c *Cache) await(ctx context.Context, what string, try, giveUp func() error) error {
	began := time.Now()
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		if err := try(); !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EACCES) {
			return err
		}
		if err := giveUp(); err != nil {
			return err
		}
		if time.Since(began) > mentionAfter {
			c.mention("waiting for another process", what)
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (c *Cache) mention(message, what string) {
	key, now := [2]string{message, what}, time.Now()
	last, said := c.mentioned.LoadOrStore(key, now)
	if !said || now.Sub(last.(time.Time)) > mentionEvery && c.mentioned.CompareAndSwap(key, last, now) {
		c.opts.Logger.Warn(message, "for", what, "folder", c.Dir())
	}
}

// vigil times how long a sign of another's progress has stayed the same. The zero value is ready.
type vigil struct {
	sign  int64
	since time.Time
}

func (v *vigil) stillFor(sign int64) time.Duration {
	if v.since.IsZero() || sign != v.sign {
		*v = vigil{sign, time.Now()}
	}
	return time.Since(v.since)
}

// lastWrite returns the latest mtime of those paths that exist, in Unix nanoseconds, or 0.
func lastWrite(paths ...string) (latest int64) {
	for _, path := range paths {
		var st unix.Stat_t
		if unix.Stat(path, &st) == nil {
			latest = max(latest, st.Mtim.Nano())
		}
	}
	return latest
}
