package checkpoint

import (
	"os"
	"path/filepath"
)

// directory is a folder on a disk, or in a [Listing].
type directory interface {
	// String and path name the folder, and a file in it, for messages and for opening.
	String() string
	path(name string) string

	sub(name string) directory
	read() (*folder, error)
	open(name string) (Source, error)
	// missing describes those of names that are not there.
	missing(names []string) ([]string, error)
	// modelName is what to call a model that is named after its folder.
	modelName() string
}

// localDir is the path of a folder on a disk.
type localDir string

func (d localDir) String() string            { return string(d) }
func (d localDir) path(name string) string   { return filepath.Join(string(d), name) }
func (d localDir) sub(name string) directory { return localDir(d.path(name)) }

type localFile struct {
	*os.File
	size int64
}

func (f localFile) Size() int64 { return f.size }

func (d localDir) open(name string) (Source, error) {
	path := d.path(name)
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if err := checkRegular(path, info); err != nil {
		return nil, err
	}
	f, err := os.Open(path)
	return localFile{f, info.Size()}, err
}

func (d localDir) modelName() string {
	dir, err := filepath.Abs(string(d))
	if err != nil || dir == "/" {
		return "model"
	}
	if name, ok := hubName(dir); ok {
		return name
	}
	return filepath.Base(dir)
}
