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

// openRegular opens a file that is not one of the weights, and returns its size.
func openRegular(path string) (*os.File, int64, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, 0, err
	}
	if err := checkRegular(path, info); err != nil {
		return nil, 0, err
	}
	f, err := os.Open(path)
	return f, info.Size(), err
}

// readHead returns enough of a file's start to tell what it is.
func readHead(path string) ([]byte, error) {
	f, size, err := openRegular(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return readAt(f, 0, min(size, sniffBytes))
}

func readFile(path string, limit int64) ([]byte, error) {
	f, size, err := openRegular(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if size > limit {
		return nil, inFile(path, corrupt("the file's %d bytes are too large: the limit is %d", size, limit))
	}
	return readAt(f, 0, size)
}

// absent reports whether err says that a path leads to nothing.
func absent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) ||
		errors.Is(err, syscall.ELOOP) || errors.Is(err, syscall.ENAMETOOLONG)
}

// missingFiles describes those of names that are not in dir. It refuses any
// that is there but is no regular file.
func missingFiles(dir string, names []string) (missing []string, err error) {
	for _, name := range names {
		path := filepath.Join(dir, name)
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
