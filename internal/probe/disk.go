package probe

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// ErrNoDirectIO means that a file's filesystem refuses O_DIRECT.
var ErrNoDirectIO = errors.New("direct I/O is refused")

// Evict drops a file from the page cache. The kernel keeps pages that are mapped.
func Evict(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	// Dirty pages cannot be dropped. A read-only filesystem has none, and may refuse to sync.
	if err := file.Sync(); err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EROFS) {
		return err
	}
	if err := unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED); err != nil {
		return &os.PathError{Op: "evict", Path: path, Err: err}
	}
	return nil
}

// Disk is a way to read: so many threads, each taking the next chunk.
type Disk struct {
	Threads int
	Chunk   int64
}

func (d Disk) String() string { return fmt.Sprintf("%d threads, %d MiB reads", d.Threads, d.Chunk>>20) }

// Disks returns the ways worth trying.
func Disks() []Disk {
	return []Disk{{16, 2 << 20}, {4, 16 << 20}, {8, 4 << 20}, {32, 1 << 20}, {16, 8 << 20}}
}

// Speed reads up to limit bytes of the files with O_DIRECT, and returns the bytes a second.
func (d Disk) Speed(ctx context.Context, paths []string, limit int64) (float64, error) {
	buffers, err := hugePages(int64(d.Threads) * d.Chunk)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Munmap(buffers) }()
	var total int64
	began := time.Now()
	for _, path := range paths {
		n, err := d.read(ctx, path, buffers, limit-total)
		if errors.Is(err, unix.EINVAL) {
			err = fmt.Errorf("%w: %w", ErrNoDirectIO, err)
		}
		if err != nil {
			return 0, err
		}
		total += n
	}
	return float64(total) / time.Since(began).Seconds(), nil
}

func (d Disk) read(ctx context.Context, path string, buffers []byte, limit int64) (int64, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return 0, err
	}
	var next, total atomic.Int64
	threads, ctx := errgroup.WithContext(ctx)
	for i := range int64(d.Threads) {
		threads.Go(func() error {
			for ctx.Err() == nil {
				off := next.Add(d.Chunk) - d.Chunk
				if off >= min(size, limit) {
					return nil
				}
				n, err := unix.Pread(int(f.Fd()), buffers[i*d.Chunk:][:d.Chunk], off)
				if err != nil && !errors.Is(err, unix.EINTR) {
					return fmt.Errorf("%s: %w", path, err)
				}
				total.Add(int64(max(n, 0)))
			}
			return context.Cause(ctx)
		})
	}
	err = threads.Wait()
	return total.Load(), err
}
