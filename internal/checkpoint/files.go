package checkpoint

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// checkRegular refuses what cannot be read at offsets, and might block if opened.
func checkRegular(path string, info fs.FileInfo) error {
	if info.Mode().IsRegular() {
		return nil
	}
	what := "a pipe, socket or device"
	if info.IsDir() {
		what = "a folder"
	}
	return inFile(path, refuse("put the file itself there", "this is %s, not a regular file", what))
}

// readHead returns enough of a file's start to tell what it is.
func readHead(dir directory, name string) ([]byte, error) {
	f, err := dir.open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return readAt(f, 0, min(f.Size(), sniffBytes))
}

func readFile(dir directory, name string, limit int64) ([]byte, error) {
	f, err := dir.open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if f.Size() > limit {
		return nil, inFile(dir.path(name), corrupt("the file's %d bytes are too large: the limit is %d", f.Size(), limit))
	}
	return readAt(f, 0, f.Size())
}

// absent reports whether err says that a path leads to nothing.
func absent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) ||
		errors.Is(err, syscall.ELOOP) || errors.Is(err, syscall.ENAMETOOLONG)
}

// missing refuses any of names that is there but is no regular file.
func (d localDir) missing(names []string) (missing []string, err error) {
	for _, name := range names {
		path := d.path(name)
		info, err := os.Stat(path)
		if err == nil {
			err = checkRegular(path, info)
		}
		if absent(err) {
			if target, err := os.Readlink(path); err == nil {
				name += " (a broken link to " + target + ")"
			}
			missing = append(missing, name)
		} else if err != nil {
			return nil, err
		}
	}
	return missing, nil
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// realPath returns the absolute path, free of links, of what path leads to.
func realPath(path string) (string, error) {
	path, err := filepath.EvalSymlinks(path)
	if err != nil || filepath.IsAbs(path) {
		return path, err
	}
	// Not os.Getwd, whose answer may hold links.
	wd, err := syscall.Getwd()
	return filepath.Join(wd, path), err
}

func within(dir, path string) bool {
	rel, err := filepath.Rel(dir, path)
	return err == nil && filepath.IsLocal(rel)
}
