package checkpoint

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// folder is what a directory holds, less hidden files.
type folder struct {
	dir        directory
	files      []string // regular files and broken links
	special    []string // pipes, sockets and devices, which are never opened
	subfolders []string
}

func (d localDir) read() (*folder, error) {
	entries, err := os.ReadDir(string(d))
	if err != nil {
		return nil, err
	}
	f := &folder{dir: d}
	for _, entry := range entries {
		name, mode := entry.Name(), entry.Type()
		if strings.HasPrefix(name, ".") {
			continue
		}
		if mode == fs.ModeSymlink {
			if target, err := os.Stat(d.path(name)); err == nil {
				mode = target.Mode()
			}
		}
		switch {
		case mode.IsDir():
			f.subfolders = append(f.subfolders, name)
		case mode.IsRegular() || mode == fs.ModeSymlink:
			f.files = append(f.files, name)
		default:
			f.special = append(f.special, name)
		}
	}
	return f, nil
}

// candidates sorts the indexes, and the files that isWeights accepts, into models.
func (f *folder) candidates(isWeights func(name string) bool) []*candidate {
	var found []*candidate
	position := make(map[series]int)
	for _, name := range f.files {
		if isIndexName(name) {
			found = append(found, &candidate{kind: indexFile, name: name, stem: stemOf(name)})
			continue
		}
		if !isWeights(name) {
			continue
		}
		s, ok := parseShard(name)
		if !ok {
			found = append(found, &candidate{kind: singleFile, name: name, stem: stemOf(name)})
			continue
		}
		i, ok := position[s.series]
		if !ok {
			i, position[s.series] = len(found), len(found)
			found = append(found, &candidate{kind: shardSeries, name: name, stem: stemOf(s.stem())})
		}
		found[i].shards = append(found[i].shards, s)
	}
	return found
}

// owner returns the model that a shard belongs to: the index that lists it, or its series.
func (f *folder) owner(name string, s shard) *candidate {
	own := &candidate{kind: shardSeries, name: name, stem: stemOf(s.stem()), shards: []shard{s}}
	for _, c := range f.candidates(func(string) bool { return true }) {
		switch {
		case c.lists(f.dir, name):
			return c
		case c.kind == shardSeries && c.shards[0].series == s.series:
			own = c
		}
	}
	return own
}

// choose picks the folder's model, and warns of the weights it passes over.
func (f *folder) choose() (*layout, error) {
	all := f.candidates(isWeightName)
	if len(all) == 0 {
		all = f.candidates(f.holdsWeights)
	}
	if len(all) == 0 {
		return nil, f.noModel()
	}
	best := f.narrow(all)
	if len(best) > 1 && best[0].rank() == rankGGUF {
		return nil, inFile(f.dir.String(), refuse("give the path of the one you want",
			"the folder holds several models, such as quantisations of one, and their headers do not single one out: %s", list(namesOf(best))))
	}
	if len(best) > 1 {
		return nil, inFile(f.dir.String(), refuse("give the path of the one you want, or add an index if they are shards of one",
			"the folder holds several models: %s", list(namesOf(best))))
	}
	l, err := best[0].layout(f.dir)
	if err != nil {
		return nil, err
	}
	if strings.EqualFold(filepath.Ext(best[0].name), ".gguf") && !genericStems[best[0].stem] {
		l.stem = best[0].stem
	}
	used := map[string]bool{best[0].name: true}
	for _, name := range l.files {
		used[name] = true
	}
	if ignored := slices.DeleteFunc(all, func(c *candidate) bool { return used[c.name] }); len(ignored) > 0 {
		l.warnings = append(l.warnings, f.dir.String()+": using "+best[0].name+" and ignoring "+list(namesOf(ignored)))
	}
	return l, nil
}

// narrow applies one preference after another. What is left over is a tie.
func (f *folder) narrow(all []*candidate) []*candidate {
	cs := prefer(all, func(c *candidate) bool { return c.rank() != rankCompanion })
	cs = prefer(cs, func(c *candidate) bool { return !c.orphaned(f.dir) })
	lowest := rankCompanion
	for _, c := range cs {
		lowest = min(lowest, c.rank())
	}
	cs = prefer(cs, func(c *candidate) bool { return c.rank() == lowest })
	if lowest == rankGGUF {
		cs = f.narrowGGUF(cs)
	}
	if slices.ContainsFunc(cs, func(c *candidate) bool { return c.stem != cs[0].stem }) {
		cs = prefer(cs, func(c *candidate) bool { return c.kind == indexFile })
		return prefer(cs, func(c *candidate) bool { return c.genuine(f.dir) })
	}
	// All are saves of one model, of which some may be left from before. As in
	// transformers, a single file goes before an index, which saving leaves behind.
	cs = prefer(cs, func(c *candidate) bool {
		indexed := func(ix *candidate) bool { return ix.lists(f.dir, c.name) }
		return c.kind != singleFile || c.genuine(f.dir) && !slices.ContainsFunc(all, indexed)
	})
	cs = prefer(cs, func(c *candidate) bool { return c.kind == singleFile })
	cs = prefer(cs, func(c *candidate) bool { return c.kind == indexFile })
	return prefer(cs, func(c *candidate) bool { return c.complete(f.dir) })
}

// prefer returns the candidates that are good, or all of them if none is.
func prefer(cs []*candidate, good func(*candidate) bool) []*candidate {
	if len(cs) == 1 {
		return cs
	}
	if kept := slices.DeleteFunc(slices.Clone(cs), func(c *candidate) bool { return !good(c) }); len(kept) > 0 {
		return kept
	}
	return cs
}

func namesOf(cs []*candidate) []string {
	names := make([]string, len(cs))
	for i, c := range cs {
		names[i] = c.name
	}
	return names
}
