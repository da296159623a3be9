package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/probe"
	"github.com/tierstore/tierstore/internal/size"
)

const (
	// slowDisk is above any SATA disk and under any NVMe one.
	slowDisk = 0.8e9

	leastSample = 16 << 20
	mostSample  = 256 << 20
	// maxEntries bounds the search for a model under a folder such as /.
	maxEntries = 2000
)

// checkDisk reads a model that is in the folder, or else a file of its own, which takes at most a quarter of the free bytes.
func checkDisk(ctx context.Context, folder string, free int64) []Check {
	if path := findWeights(folder); path != "" {
		return checkReads(ctx, path, path)
	}
	path, err := writeSample(ctx, folder, min(free/4, mostSample))
	if err != nil {
		why := fmt.Sprintf("%s holds no model to read, and no test file can be written: %v", folder, err)
		c := skipped("direct I/O", why)
		c.Remedy = "give a folder on the same disk that holds a model, or is writable and has " + size.Format(4*leastSample) + " free"
		return []Check{c, skipped("disk", "no file to read")}
	}
	checks := checkReads(ctx, path, "a fresh file in "+folder)
	if err := os.Remove(path); err != nil {
		checks = append(checks, warning("test file", err.Error(), "remove "+path))
	}
	return checks
}

func checkReads(ctx context.Context, path, what string) []Check {
	speed, err := probe.DiskSpeed(ctx, []string{path})
	if err != nil {
		c := warning("direct I/O", err.Error(), "check the file's permissions, and the kernel's log for faults of the disk")
		if errors.Is(err, probe.ErrNoDirectIO) {
			c.Remedy = "reads fall back to the page cache, which is slower for cold files; keep models on a local ext4 or XFS filesystem"
		}
		return []Check{c, skipped("disk", "it needs direct I/O")}
	}
	c := measured("disk", speed, "reading "+what)
	var filesystem unix.Statfs_t
	switch {
	case unix.Statfs(path, &filesystem) == nil && filesystem.Type == unix.TMPFS_MAGIC:
		c.Detail += ", which is in RAM"
		c = c.warn("files on tmpfs take memory outside the budgets; keep models on a disk")
	case speed < slowDisk:
		c = c.warn("keep models on a local NVMe disk, or give the budgets at which tierctl plan says the disk falls silent")
	}
	return []Check{passed("direct I/O", "O_DIRECT reads work"), c}
}

// findWeights returns the largest weight file under folder that is worth timing, or "".
func findWeights(folder string) (best string) {
	largest, entries := int64(leastSample-1), 0
	// What cannot be listed is passed over. The separator makes a link to a folder count as one.
	_ = filepath.WalkDir(folder+string(filepath.Separator), func(path string, _ fs.DirEntry, _ error) error {
		if entries++; entries > maxEntries {
			return fs.SkipAll
		}
		var st unix.Stat_t
		if ext := filepath.Ext(path); ext != ".safetensors" && ext != ".gguf" || unix.Stat(path, &st) != nil {
			return nil
		}
		sparse := st.Blocks*512 < st.Size/2 // holes read faster than any disk
		if st.Mode&unix.S_IFMT == unix.S_IFREG && !sparse && st.Size > largest && unix.Access(path, unix.R_OK) == nil {
			best, largest = path, st.Size
		}
		return nil
	})
	return best
}

// writeSample writes noise, which no filesystem can compress, up to limit bytes or for about a second.
func writeSample(ctx context.Context, folder string, limit int64) (path string, err error) {
	if limit < leastSample {
		return "", errors.New("the disk is nearly full")
	}
	f, err := os.CreateTemp(folder, ".tierctl-doctor-")
	if err != nil {
		return "", err
	}
	noise, piece := rand.NewChaCha8([32]byte{}), make([]byte, leastSample)
	for began := time.Now(); err == nil && limit >= leastSample && time.Since(began) < time.Second; limit -= leastSample {
		_, _ = noise.Read(piece) // never fails
		_, err = f.Write(piece)
		err = errors.Join(err, f.Sync(), context.Cause(ctx))
	}
	if err = errors.Join(err, f.Close()); err != nil {
		return "", errors.Join(err, os.Remove(f.Name()))
	}
	return f.Name(), nil
}

// freeSpace returns the bytes that may be written under folder. If that is unknown, writing will tell.
func freeSpace(folder string) int64 {
	var st unix.Statfs_t
	if unix.Statfs(folder, &st) != nil || st.Blocks == 0 {
		return math.MaxInt64
	}
	return int64(min(float64(st.Bavail)*float64(st.Bsize), 1<<62))
}
