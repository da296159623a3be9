package checkpoint

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
)

// Listing is a tree of files that lie on no local disk.
type Listing struct {
	Root  string   // what messages put before a file's name, such as hf://org/name
	Name  string   // of a model that is named after the root
	Files []string // clean, slash-separated and relative to the root
	Path  string   // the file or folder that is wanted, or "" for the root
	Alone bool     // as for [OpenAlone]
}

// OpenListed is [Open] for a listing, and makes the same choices. It calls open
// with names from Files, also for those that it only looks at and closes.
func OpenListed[S Source](ctx context.Context, l Listing, open func(name string) (S, error)) (*Checkpoint, []S, error) {
	t := newListedTree(l, func(name string) (Source, error) { return open(name) })
	return openWith(ctx, t.resolve, l.Path, func(path string) (S, error) { return open(strings.TrimPrefix(path, l.Root+"/")) })
}

// listedTree is a Listing in use, with its files sorted.
type listedTree struct {
	Listing
	openFile func(name string) (Source, error)
	// failure is the first failed read. Choosing takes an unreadable file for an
	// unsuitable one, and an outage must not change which model is loaded.
	failure error
}

func newListedTree(l Listing, open func(name string) (Source, error)) *listedTree {
	l.Files = slices.Compact(slices.Sorted(slices.Values(l.Files)))
	return &listedTree{Listing: l, openFile: open}
}

func (t *listedTree) resolve(name string) (*layout, error) {
	l, err := t.locate(name)
	if err = cmp.Or(t.failure, err); err != nil {
		return nil, err
	}
	return l, l.checkComplete()
}

func (t *listedTree) locate(name string) (*layout, error) {
	parent, file := path.Split(name)
	dir := listedDir{t, path.Clean(parent)}
	switch whole := (listedDir{t, path.Clean(name)}); {
	case t.has(name) && t.Alone:
		return &layout{dir: dir, files: []string{file}, stem: stemOf(file), alone: true}, nil
	case t.has(name):
		return locateFile(dir, file)
	case name != "" && len(whole.below()) == 0:
		return nil, fmt.Errorf("%s: %w; check its spelling, or leave it out to have the weights chosen", whole, fs.ErrNotExist)
	case t.Alone:
		return nil, inFile(whole.String(), refuse("give the path of one weight file", "it is a folder"))
	default:
		f, _ := whole.read() // a listing is in memory
		return f.choose()
	}
}

func (t *listedTree) has(name string) bool {
	_, found := slices.BinarySearch(t.Files, name)
	return found
}

// listedDir is a folder of a tree. The root is ".".
type listedDir struct {
	*listedTree
	dir string
}

func (d listedDir) String() string            { return d.path("") }
func (d listedDir) sub(name string) directory { return listedDir{d.listedTree, path.Join(d.dir, name)} }

func (d listedDir) path(name string) string {
	return d.Root + strings.TrimSuffix(path.Join("/", d.dir, name), "/")
}

func (d listedDir) modelName() string { return path.Join(d.Name, d.dir) }

// below returns the files at any depth, relative to d.
func (d listedDir) below() (names []string) {
	if d.dir == "." {
		return d.Files
	}
	first, _ := slices.BinarySearch(d.Files, d.dir+"/")
	for _, file := range d.Files[first:] {
		name, ok := strings.CutPrefix(file, d.dir+"/")
		if !ok {
			break
		}
		names = append(names, name)
	}
	return names
}

func (d listedDir) read() (*folder, error) {
	f := &folder{dir: d}
	for _, name := range d.below() {
		switch first, _, nested := strings.Cut(name, "/"); {
		case strings.HasPrefix(name, "."):
		case nested:
			f.subfolders = append(f.subfolders, first)
		default:
			f.files = append(f.files, name)
		}
	}
	f.subfolders = slices.Compact(f.subfolders)
	return f, nil
}

func (d listedDir) missing(names []string) ([]string, error) {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return d.has(path.Join(d.dir, name)) }), nil
}

func (d listedDir) open(name string) (Source, error) {
	source, err := d.openFile(path.Join(d.dir, name))
	d.failure = cmp.Or(d.failure, err)
	return watchedSource{source, d.listedTree}, err
}

// watchedSource notes its failures in a tree.
type watchedSource struct {
	Source
	tree *listedTree
}

func (s watchedSource) ReadAt(p []byte, off int64) (int, error) {
	n, err := s.Source.ReadAt(p, off)
	if n < len(p) {
		s.tree.failure = cmp.Or(s.tree.failure, inFile(s.Name(), err))
	}
	return n, err
}
