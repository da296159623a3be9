package nvme

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func within(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

// making holds a key's lock and a draft of it, as a process at work does.
func (c testCache) making(key string) *Draft {
	unlock, err := c.Lock(c.t.Context(), "test", key)
	must(c.t, err)
	d, err := c.Create(c.t.Context(), "test", key, 1)
	must(c.t, err)
	c.t.Cleanup(func() { unlock(); must(c.t, d.Close()) })
	return d
}

func TestClaimWaitsOnlyForAHolderAtWork(t *testing.T) {
	holder := cacheIn(t, t.TempDir(), 0)
	c, log := cacheIn(t, holder.Dir(), 0), new(bytes.Buffer)
	c.patience, c.opts.Logger = time.Hour, slog.New(slog.NewTextHandler(log, nil))
	claim := func(key string, limit time.Duration) error {
		release, err := c.Claim(within(t, limit), "test", key)
		if err == nil {
			release()
		}
		return err
	}
	age := func(d *Draft) { must(t, os.Chtimes(d.file.Name(), time.Time{}, time.Now().Add(-2*time.Hour))) }

	queued, active := holder.making("queued"), holder.making("active")
	age(queued)
	wantErr(t, claim("queued", 50*time.Millisecond), context.DeadlineExceeded, "")

	holder.put("active", 1)
	must(t, claim("active", time.Minute))

	age(active)
	cacheIn(t, holder.Dir(), 0).making("a third party's")
	must(t, claim("queued", time.Minute))
	if !strings.Contains(log.String(), "no progress") || !strings.Contains(log.String(), "test entry") {
		t.Errorf("logged %q", log)
	}

	unlock, err := holder.Lock(t.Context(), "test", "no draft yet")
	must(t, err)
	defer unlock()
	c.patience = 20 * time.Millisecond
	must(t, claim("no draft yet", time.Minute))
}

func TestStoppedHolderOfTheLedgerFailsOnlyWrites(t *testing.T) {
	c := cacheIn(t, t.TempDir(), 0)
	c.patience = 20 * time.Millisecond
	c.put("old", 100)
	d, err := c.Create(t.Context(), "test", "unwanted", 1)
	must(t, err)
	ledger, err := cacheIn(t, c.Dir(), 0).lockLedger(t.Context())
	must(t, err)

	_, err = c.Create(within(t, time.Minute), "test", "new", 1)
	wantErr(t, err, ErrCacheUnwritable, "another process holds its lock")
	c.patience = time.Hour
	_, err = c.Prune(within(t, 10*time.Millisecond), 0)
	wantErr(t, err, context.DeadlineExceeded, "")
	must(t, errors.Join(d.Close(), checkPayload(c.open("old"), payloadOf("old", 100))))
	if left, _ := os.ReadDir(c.path(draftsName)); len(left) > 0 {
		t.Errorf("drafts were left: %v", left)
	}

	unlockBytes(ledger)
	c.put("new", 100)
	c.wantKeys("old", "new")
}

func TestStoppedEvictorDoesNotBlockAReader(t *testing.T) {
	c := cacheIn(t, t.TempDir(), 0)
	evictor, err := os.Open(c.put("k", 100))
	must(t, err)
	defer evictor.Close()
	must(t, flock(evictor, unix.LOCK_EX))
	e, err := c.Open(within(t, time.Minute), "test", "k")
	must(t, err)
	must(t, errors.Join(os.Remove(e.Name()), checkPayload(e, payloadOf("k", 100)), e.Close()))
}

func TestDraftOutlivesTheFolder(t *testing.T) {
	for _, deleted := range []string{"", draftsName} {
		c, data := cacheIn(t, t.TempDir(), 0), payloadOf("k", 3*chunkSize+5)
		d, err := c.Create(t.Context(), "test", "k", 2*int64(len(data)))
		must(t, err)
		_, before := d.WriteAt(data[:100], 0)
		must(t, os.RemoveAll(c.path(deleted)))
		_, after := d.WriteAt(data[100:], 100)
		e, err := d.Commit(t.Context(), int64(len(data)))
		must(t, errors.Join(before, after, err))
		must(t, errors.Join(checkPayload(e, data), e.Close(), d.Close(), checkPayload(c.open("k"), data)))
		c.wantKeys("k")
	}
}
