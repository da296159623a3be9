package checkpoint

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// layout is the files that make up one model.
type layout struct {
	dir      directory
	files    []string // relative to dir
	index    *index   // or nil
	stem     string   // what the files are called, if that names the model better than dir does
	alone    bool     // the one file need not be a whole model
	warnings []string
}

// resolve finds the model that path stands for, and checks that its files are there.
func resolve(path string) (*layout, error) {
	l, err := locate(path)
	if err != nil {
		return nil, err
	}
	if err := l.checkComplete(); err != nil || l.index == nil {
		return l, err
	}
	return l, l.index.checkLinks()
}

func (l *layout) checkComplete() error {
	missing, err := l.dir.missing(l.files)
	if len(missing) == 0 {
		return err
	}
	return inFile(l.dir.String(), refuse("finish the download, or copy the rest into the folder",
		"missing %d of %d weight files: %s", len(missing), len(l.files), list(missing)))
}

func resolveAlone(path string) (*layout, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, inFile(path, refuse("give the path of one weight file", "it is not a regular file"))
	}
	dir, name := filepath.Split(path)
	if dir, err = cleanDir(dir); err != nil {
		return nil, err
	}
	return &layout{dir: localDir(dir), files: []string{name}, stem: stemOf(name), alone: true}, nil
}

func cleanDir(dir string) (string, error) {
	// Joining paths drops "link/..", which the kernel reads as the parent of the link's target.
	if slices.Contains(strings.Split(dir, "/"), "..") {
		return realPath(dir)
	}
	return filepath.Clean(dir), nil
}

func locate(path string) (*layout, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, hintAtHub(path, err)
	}
	dir, name := path, ""
	if !info.IsDir() {
		dir, name = filepath.Split(path)
	}
	if dir, err = cleanDir(dir); err != nil {
		return nil, err
	}
	if name != "" {
		return locateFile(localDir(dir), name)
	}
	if isHubRepo(dir) {
		if dir, err = hubSnapshot(dir); err != nil {
			return nil, err
		}
	}
	f, err := localDir(dir).read()
	if err != nil {
		return nil, err
	}
	return f.choose()
}

// locateFile widens a file to the model it belongs to: an index to its shards,
// and a shard to its siblings.
func locateFile(dir directory, name string) (*layout, error) {
	head, err := readHead(dir, name)
	if err != nil {
		return nil, err
	}
	c := &candidate{kind: singleFile, name: name, stem: stemOf(name)}
	if s, ok := parseShard(name); looksLikeJSON(head) && !isWeightName(name) {
		c.kind = indexFile
	} else if ok && sniff(head) != "" {
		f, err := dir.read()
		if err != nil {
			return nil, err
		}
		c = f.owner(name, s)
	}
	l, err := c.layout(dir)
	if err == nil && !genericStems[c.stem] {
		l.stem = c.stem
	}
	return l, err
}

// genericStems are file names that say nothing of the model.
var genericStems = map[string]bool{
	"": true, "model": true, "pytorch_model": true, "diffusion_pytorch_model": true, "consolidated": true, "weights": true,
}

// name returns a short name for the model.
func (l *layout) name() string {
	if l.stem != "" {
		return l.stem
	}
	return l.dir.modelName()
}

func (l *layout) path(file int) string { return l.dir.path(l.files[file]) }
