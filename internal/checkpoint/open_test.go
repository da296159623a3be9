package checkpoint

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
)

const (
	single   = "model.safetensors"
	shard1   = "model-00001-of-00002.safetensors"
	shard2   = "model-00002-of-00002.safetensors"
	theIndex = "model.safetensors.index.json"
	repo     = "models--org--name/"
)

var (
	fileA, fileB, fileOld = safetensorsOf("a"), safetensorsOf("b"), safetensorsOf("old")

	indexAB   = indexOf("a", shard1, "b", shard2)
	unindexed = tree{shard1: fileA, shard2: fileB}
	indexed   = unindexed.with(tree{theIndex: indexAB})
	splitGGUF = tree{"m-00001-of-00003.gguf": ggufPart(0, 3), "m-00002-of-00003.gguf": ggufPart(1, 3, "a"), "m-00003-of-00003.gguf": ggufPart(2, 3, "b")}
	hubCache  = tree{
		repo + "refs/main": "new\n", repo + "blobs/1": fileA, repo + "blobs/2": "-> ../../store/2", "store/2": fileB,
		repo + "snapshots/new/" + shard1: "-> ../../blobs/1", repo + "snapshots/new/" + shard2: "-> ../../blobs/2",
		repo + "snapshots/new/" + theIndex: indexAB, repo + "snapshots/old/" + single: fileOld,
	}
)

func (tr tree) with(more tree) tree {
	tr = maps.Clone(tr)
	maps.Copy(tr, more)
	return tr
}

func (tr tree) without(names ...string) tree {
	tr = maps.Clone(tr)
	for _, name := range names {
		delete(tr, name)
	}
	return tr
}

// Every case holds the tensors a and b, in some layout.
func TestOpenFindsTheModel(t *testing.T) {
	both := safetensorsOf("a", "b")
	oldSet := tree{"model-00001-of-00001.safetensors": fileOld}
	for title, c := range map[string]struct {
		files               tree
		path, name, warning string
	}{
		"file":                {tree{"gpt2.5.safetensors": both}, "gpt2.5.safetensors", "gpt2.5", ""},
		"generic file":        {tree{single: both}, single, "root", ""},
		"by content":          {tree{"blob": ggufOf("a", "b"), "README": "hello"}, "", "root", ""},
		"wrong extension":     {tree{single: ggufOf("a", "b")}, "", "root", ""},
		"index":               {indexed, theIndex, "root", ""},
		"shard":               {indexed, shard2, "root", ""},
		"shard, no index":     {unindexed, shard2, "root", ""},
		"unpadded":            {tree{"w-1-of-2.safetensors": fileA, "w-2-of-2.safetensors": fileB}, "", "root", ""},
		"from 0 to count":     {tree{"w-0-of-1.safetensors": fileA, "w-1-of-1.safetensors": fileB}, "", "root", ""},
		"from 0":              {tree{"w-0-of-2.safetensors": fileA, "w-1-of-2.safetensors": fileB}, "", "root", "w-2-of-2"},
		"BOM and CRLF":        {indexed.with(tree{theIndex: utf8BOM + strings.ReplaceAll(indexAB, "\n", "\r\n")}), theIndex, "root", ""},
		"UTF-16":              {indexed.with(tree{theIndex: "\xff\xfe" + strings.Join(strings.Split(indexAB, ""), "\x00") + "\x00"}), theIndex, "root", ""},
		"UTF-16, no mark":     {indexed.with(tree{theIndex: "\x00" + strings.Join(strings.Split(indexAB, ""), "\x00")}), theIndex, "root", ""},
		"ref from PowerShell": {hubCache.with(tree{repo + "refs/main": "\xff\xfen\x00e\x00w\x00\r\x00\n\x00"}), repo, "org/name", ""},
		"subfolder":           {tree{theIndex: indexOf("a", "./x/y", "b", "x/y"), "x/y": both}, "", "root", ""},
		"litter":              {unindexed.with(tree{"._" + shard1: "x", shard2 + ".part": "x", "pytorch_model.bin": "x", "d.gguf/x": ""}), "", "root", ""},
		"old shards":          {indexed.with(oldSet), "", "root", "ignoring model-00001-of-00001"},
		"old partial set":     {unindexed.with(tree{"model-00003-of-00003.safetensors": fileOld}), "", "root", "ignoring"},
		"old set and file":    {oldSet.with(tree{single: both}), "", "root", "ignoring"},
		"old index":           {tree{single: both, theIndex: indexAB}, "", "root", "ignoring " + theIndex},
		"only consolidated":   {tree{"consolidated.safetensors": both, theIndex: indexAB}, "", "root", "ignoring"},
		"other formats":       {unindexed.with(tree{"consolidated.safetensors": fileOld, "m.gguf": ggufOf("old")}), "", "root", "m.gguf"},
		"variant":             {tree{"unet.safetensors": both, "unet.fp16.safetensors": fileOld}, "", "root", "fp16"},
		"companion":           {tree{"m.gguf": ggufOf("a", "b"), "mmproj-m.gguf": ggufOf("old")}, "", "m", "mmproj"},
		"one pulled":          {tree{"m-Q4.gguf": ggufOf("a", "b"), "m-Q8.gguf": lfsPointer}, "", "m-Q4", "m-Q8"},
		"index decides":       {indexed.with(tree{shard1: safetensorsOf("b", "a")}), "", "root", "second copies"},
		"index of the file":   {tree{single: fileA, "more": fileB, theIndex: indexOf("a", single, "b", "more")}, "", "root", ""},
		"index omits":         {tree{theIndex: indexOf("a", shard1), shard1: both}, "", "root", `"b"`},
		"split GGUF":          {splitGGUF, "m-00003-of-00003.gguf", "m", ""},
		"hub repository":      {hubCache, repo, "org/name", ""},
		"hub shard":           {hubCache, repo + "snapshots/new/" + shard2, "org/name", ""},
		"hub without ref":     {hubCache.without(repo+"refs/main", repo+"snapshots/old/"+single), repo, "org/name", ""},
		"folder of links":     {indexed.with(tree{"l/" + shard1: "-> ../" + shard1, "l/" + shard2: "-> ../" + shard2, "l/" + theIndex: "-> ../" + theIndex}), "l", "l", ""},
		"parent of a link":    {tree{"x/" + single: both, "x/y/z": "", "l": "-> x/y", single: fileOld}, "l/..", "x", ""},
		"escapes":             {tree{"\x1b/" + single: both + "x"}, "\x1b", `\x1b`, `\x1b/` + single},
	} {
		t.Run(title, func(t *testing.T) {
			got, err := load(t, c.files.write(t)+"/"+c.path)
			must(t, err)
			if len(got.Tensors) != 2 || got.Tensors[0].Name != "a" || got.Tensors[1].Name != "b" || got.Name != c.name {
				t.Errorf("got %q with %v, want %q with a and b", got.Name, got.Tensors, c.name)
			}
			if warnings := strings.Join(got.Warnings, "\n"); !strings.Contains(warnings, c.warning) || c.warning == "" && warnings != "" {
				t.Errorf("warnings = %q, want %q", warnings, c.warning)
			}
		})
	}
}

func TestOpenRefuses(t *testing.T) {
	withIndex := func(text string) tree { return indexed.with(tree{theIndex: text}) }
	for words, c := range map[string]struct {
		files tree
		path  string
	}{
		"folder is empty":                    {tree{}, ""},
		"no safetensors or GGUF":             {tree{"config.json": "{}"}, ""},
		"weight_map":                         {tree{"config.json": "{}"}, "config.json"},
		"pickle|pytorch_model.bin":           {tree{"pytorch_model.bin": "\x80\x02}"}, ""},
		"other formats|m.onnx":               {tree{"m.onnx": "x"}, ""},
		"incomplete|m.gguf.part":             {tree{"m.gguf.part": ggufOf("a")}, ""},
		"subfolders: unet":                   {tree{"unet/" + single: fileA}, ""},
		"several models|a.gguf|b.gguf":       {tree{"a.gguf": ggufOf("a"), "b.gguf": ggufOf("a")}, ""},
		"no tensors":                         {tree{single: safetensorsOf()}, ""},
		"missing|" + shard2:                  {indexed.without(shard2), ""},
		"missing|" + shard1:                  {unindexed.without(shard1).with(tree{"consolidated.safetensors": fileOld}), ""},
		"missing 2 of 2":                     {tree{theIndex: indexAB, "adapter_model.safetensors": fileOld}, ""},
		"missing|m-00001-of-00003.gguf":      {splitGGUF.without("m-00001-of-00003.gguf"), "m-00002-of-00003.gguf"},
		"missing|broken link":                {hubCache.without(repo + "blobs/1"), repo},
		"missing|part 2 of 3":                {tree{"m.gguf": ggufPart(1, 3, "a")}, ""},
		"header says part 2 of 4":            {splitGGUF.with(tree{"m-00002-of-00003.gguf": ggufPart(1, 4, "a")}), ""},
		"is gguf, but":                       {unindexed.with(tree{shard2: ggufOf("b")}), ""},
		"shards|limit":                       {tree{"m-1-of-999999999.gguf": ggufOf("a")}, ""},
		shard1 + ": the file is empty":       {indexed.with(tree{shard1: "", shard2: lfsPointer}), ""},
		"duplicate|" + shard1 + "|" + shard2: {unindexed.with(tree{shard2: fileA}), ""},
		`"b" is missing from ` + shard2:      {indexed.with(tree{shard1: safetensorsOf("a", "b"), shard2: fileOld}), ""},
		theIndex + "|LFS":                    {withIndex(lfsPointer), ""},
		theIndex + "|truncated":              {withIndex(indexAB[:50]), ""},
		theIndex + "|line 6|a comma":         {withIndex(strings.Replace(indexAB, "\n}}", ",\n}}", 1)), ""},
		theIndex + "|is empty":               {withIndex(indexOf()), ""},
		theIndex + "|duplicate":              {withIndex(indexOf("a", shard1, "a", shard2)), ""},
		"outside|../x":                       {withIndex(indexOf("a", "../x")), ""},
		"outside|/x":                         {withIndex(indexOf("a", "/x")), ""},
		"outside|link":                       {tree{"m/" + theIndex: indexOf("a", "x"), "m/x": "-> ../x", "x": fileA}, "m"},
		"outside|up/x":                       {tree{"m/" + theIndex: indexOf("a", "up/x"), "m/up": "-> ..", "x": fileA}, "m"},
		"a folder, not a regular file":       {withIndex(indexOf("a", ".")), ""},
		"several snapshots|new|old":          {hubCache.without(repo + "refs/main"), repo},
		"refs/main|missing":                  {hubCache.with(tree{repo + "refs/main": "../.."}), repo},
		`\x1b[2J.gguf|\a`:                    {tree{"\x1b[2J.gguf": ggufOf("\a", "\a")}, ""},
	} {
		t.Run("", func(t *testing.T) {
			_, err := load(t, filepath.Join(c.files.write(t), c.path))
			wantRefusal(t, err, words)
		})
	}
}

func TestOpenNeverOpensAPipe(t *testing.T) {
	dir := tree{"m.gguf": ggufOf("a"), "i.json": indexOf("a", single)}.write(t)
	must(t, syscall.Mkfifo(filepath.Join(dir, single), 0o644))
	_, err := load(t, dir)
	must(t, err)
	for _, path := range []string{single, "i.json"} {
		_, err = load(t, filepath.Join(dir, path))
		wantRefusal(t, err, "pipe")
	}
}

func TestOpenAbsentPath(t *testing.T) {
	_, err := load(t, filepath.Join(t.TempDir(), "\x1b"))
	if !errors.Is(err, fs.ErrNotExist) || errors.Is(err, ErrInvalid) || strings.Contains(err.Error(), "\x1b") {
		t.Errorf("error = %q, want a printable fs.ErrNotExist", err)
	}
}

// flakySource counts itself open, and fails reads with err.
type flakySource struct {
	Source
	open *atomic.Int32
	err  error
}

func (s flakySource) Close() error {
	s.open.Add(-1)
	return s.Source.Close()
}

func (s flakySource) ReadAt(p []byte, off int64) (int, error) {
	if s.err != nil {
		return 0, s.err
	}
	return s.Source.ReadAt(p, off)
}

func TestFailedOpenClosesEverything(t *testing.T) {
	dir := indexed.write(t)
	for _, fault := range []error{syscall.EMFILE, syscall.EIO, context.Canceled} {
		ctx, cancel := context.WithCancel(t.Context())
		var open atomic.Int32
		_, _, err := Open(ctx, dir, func(path string) (s flakySource, err error) {
			if filepath.Base(path) == shard2 {
				switch {
				case errors.Is(fault, syscall.EMFILE):
					return s, fault
				case errors.Is(fault, syscall.EIO):
					s.err = fault
				default:
					cancel()
				}
			}
			open.Add(1)
			s.open = &open
			s.Source, err = openFile(path)
			return s, err
		})
		cancel()
		if !errors.Is(err, fault) || errors.Is(err, ErrInvalid) || open.Load() != 0 {
			t.Errorf("%v: error = %v, with %d files left open", fault, err, open.Load())
		}
	}
}
