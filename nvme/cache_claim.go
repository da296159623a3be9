package nvme

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"
)

// Claim is [Cache.Lock] for an entry that does no harm if it is made twice. It
// waits for the holder only while that makes progress and the entry is absent,
// and then returns without the lock. Either way, try Open again before Create.
func (c *Cache) Claim(ctx context.Context, kind, key string) (release func(), err error) {
	var (
		holder vigil
		looked time.Time
	)
	release, err = c.lockKey(ctx, kind, key, func() error {
		if time.Since(looked) < c.patience/50 {
			return nil
		}
		looked = time.Now()
		if _, made := statFile(c.path(entryName(kind, key))); made {
			return errNeedless
		}
		if !c.hasStalled(&holder, c.lastWriteOfMakers(kind, key)) {
			return nil
		}
		c.metStall.Store(true)
		c.mention(goingOn, describeKind(kind))
		return errNeedless
	})
	if errors.Is(err, errNeedless) {
		return func() {}, nil
	}
	return release, err
}

// hasStalled judges a holder by its last write. One that was stopped may hold
// dozens of keys, and must not cost the whole patience for each.
func (c *Cache) hasStalled(holder *vigil, wrote int64) bool {
	still := holder.stillFor(wrote)
	if wrote != 0 {
		return max(still, time.Since(time.Unix(0, wrote))) > c.patience
	}
	return still > c.patience || c.metStall.Load() && still > c.patience/20
}

// A draft's name is 32 hex digits: so many for its key, as many for its writer, and the rest random.
const draftField = 10

func (c *Cache) draftName(kind, key string) string {
	return entryName(kind, key)[:draftField] + c.writer + randomHex(32-2*draftField) + ".draft"
}

func randomHex(digits int) string {
	id := make([]byte, digits/2)
	rand.Read(id)
	return fmt.Sprintf("%x", id)
}

// lastWriteOfMakers is lastWrite for all drafts of those who have a draft of
// the key, which may be waiting its turn behind their others.
func (c *Cache) lastWriteOfMakers(kind, key string) (latest int64) {
	drafts, _ := os.ReadDir(c.path(draftsName)) // a folder that cannot be listed shows no progress
	prefix, makers, byWriter := entryName(kind, key)[:draftField], []string{}, map[string][]string{}
	for _, draft := range drafts {
		if name := draft.Name(); draftPattern.MatchString(name) {
			writer := name[draftField : 2*draftField]
			byWriter[writer] = append(byWriter[writer], c.path(draftsName, name))
			if strings.HasPrefix(name, prefix) {
				makers = append(makers, writer)
			}
		}
	}
	for _, writer := range makers {
		latest = max(latest, lastWrite(byWriter[writer]...))
	}
	return latest
}
