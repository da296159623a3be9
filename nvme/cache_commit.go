package nvme

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/zeebo/xxh3"
	"golang.org/x/sys/unix"
)

// Commit makes the first size bytes an entry, in place of any with that key,
// and returns it open. Those who have the former entry open keep its bytes.
// If another has committed the same bytes since Create, that entry stays and is returned.
// If a byte is unwritten the draft stays as it was; any other failure discards it.
func (d *Draft) Commit(ctx context.Context, size int64) (*Entry, error) {
	d.inUse.Lock()
	defer d.inUse.Unlock()
	switch written := d.Written(); {
	case d.file == nil:
		return nil, errDraftOver
	case size < 0 || size > written:
		return nil, fmt.Errorf("a draft cannot be committed at %d bytes: byte %d was never written", size, written)
	}
	table, err := d.seal(size)
	if err != nil {
		return nil, errors.Join(writeError(err), d.discard())
	}
	e, err := d.commit(ctx, table)
	for ; errors.Is(err, errOvertaken); e, err = d.commit(ctx, table) {
		if twin := d.openTwin(ctx); twin != nil {
			_ = d.discard() // a draft left behind is swept
			return twin, nil
		}
	}
	if err != nil {
		return nil, errors.Join(err, d.discard())
	}
	d.closeFile()
	return e, nil
}

var errOvertaken = errors.New("another has committed the key meanwhile")

// openTwin returns the key's entry if it has the sealed draft's bytes. Were it
// replaced, replicas that start together would each hold a nameless copy on the disk.
func (d *Draft) openTwin(ctx context.Context) *Entry {
	e, err := d.cache.Open(ctx, d.header.kind, d.header.key)
	if err != nil {
		return nil
	}
	if e.header.Size != d.header.Size || e.header.TableSum != d.header.TableSum {
		e.Close()
		return nil
	}
	return e
}

func (d *Draft) commit(ctx context.Context, table []byte) (*Entry, error) {
	var e *Entry
	place := func(l *ledger) error {
		if err := errors.Join(context.Cause(ctx), refuseNewer(d.target())); err != nil {
			return err
		}
		if now, ok := statFile(d.target()); ok && now.inode != d.former {
			d.former = now.inode
			return errOvertaken
		}
		file, err := d.install(ctx, l)
		if err == nil {
			e = &Entry{cache: d.cache, file: file, header: d.header, sums: table}
			e.noteUse(unix.Timespec{Sec: d.header.Stamp})
		}
		return err
	}
	err := despiteDeletion(func() error {
		if err := d.restore(ctx); err != nil {
			return err
		}
		return d.cache.withLedger(ctx, place)
	})
	// Should the new name not reach the disk, the entry is only made again.
	if dir, err := os.Open(d.cache.Dir()); err == nil {
		_ = onPath("sync", dir.Name(), dir.Sync)
		dir.Close()
	}
	return e, err
}

// restore copies a sealed draft to a new file, if its own was deleted with the folder.
func (d *Draft) restore(ctx context.Context) error {
	if _, err := os.Lstat(d.file.Name()); !absent(err) {
		return nil
	}
	next := &Draft{cache: d.cache, header: d.header}
	if err := d.cache.withLedger(ctx, next.start); err != nil {
		return err
	}
	const step = 64 << 20 // between looks at ctx
	for off, size := int64(0), d.header.fileSize(); off < size; off += step {
		_, err := io.Copy(next.file, io.NewSectionReader(d.file, off, min(step, size-off)))
		if err = errors.Join(writeError(err), context.Cause(ctx)); err != nil {
			return errors.Join(err, next.discard())
		}
	}
	d.closeFile()
	d.file, d.reserved = next.file, next.reserved
	return writeError(onPath("sync", d.file.Name(), d.file.Sync))
}

// seal writes the checksums and the header, and waits for the disk.
func (d *Draft) seal(size int64) (table []byte, err error) {
	h, buf := d.header, make([]byte, chunkSize)
	for i, sum := range d.sums[:chunks(size)] {
		off := int64(i) * chunkSize
		if chunk := buf[:min(chunkSize, size-off)]; sum == 0 || len(chunk) < chunkSize {
			if err := readAt(d.file, chunk, h.payload()+off); err != nil {
				return nil, err
			}
			sum = xxh3.Hash(chunk)
		}
		table = le.AppendUint64(table, sum)
	}
	// The stamp lies in the past, so that on the coarsest clock a write still changes the mtime.
	h.Size, h.Stamp, h.TableSum = size, time.Now().Unix()&^1-2, xxh3.Hash(table)
	_, tableErr := writeAt(d.file, table, h.table())
	_, headerErr := writeAt(d.file, h.encode(), 0)
	return table, errors.Join(tableErr, headerErr, onPath("sync", d.file.Name(), d.file.Sync))
}

// install gives back what was reserved and not needed, and renames the draft into
// place. That comes last, so that a failure leaves the former entry as it was.
func (d *Draft) install(ctx context.Context, l *ledger) (*File, error) {
	if err := d.setLength(d.file); err != nil {
		return nil, writeError(err)
	}
	l.used -= d.reserved.cost - costOf(d.header.fileSize())
	file, err := l.openHeld(ctx, d.file.Name())
	if errors.Is(err, ErrNoEntry) {
		return nil, writeError(&os.PathError{Op: "open", Path: d.file.Name(), Err: unix.ENOENT})
	} else if err != nil {
		return nil, err
	}
	former, _ := statFile(d.target())
	if err := onPath("rename", d.file.Name(), func() error { return os.Rename(d.file.Name(), d.target()) }); err != nil {
		return nil, errors.Join(writeError(err), file.Close())
	}
	l.used -= former.cost
	file.name = d.target()
	return file, nil
}
