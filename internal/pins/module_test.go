package pins

import (
	"bytes"
	"encoding/json"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
)

const modulePrefix = "github.com/tierstore/tierstore/"

// listed is a package as go list describes it.
type listed struct {
	ImportPath, Name, Dir, Export string
	GoFiles, CgoFiles             []string
}

// module gives the types of this module's packages, which go by their folders.
type module struct {
	packages map[string]listed
	files    *token.FileSet
	importer types.Importer
}

var listModule = sync.OnceValues(func() (*module, error) {
	args := []string{"list", "-buildvcs=false", "-export", "-deps", "-json=ImportPath,Name,Dir,Export,GoFiles,CgoFiles"}
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		args = append(args, "-race") // to use what go test has just compiled
	}
	list := exec.Command("go", append(args, "./...")...)
	var stderr bytes.Buffer
	list.Dir, list.Stderr = "../..", &stderr
	out, err := list.Output()
	if err != nil {
		return nil, fmt.Errorf("go list: %w\n%s", err, &stderr)
	}
	m := &module{packages: map[string]listed{}, files: token.NewFileSet()}
	exports := map[string]string{}
	for d := json.NewDecoder(bytes.NewReader(out)); d.More(); {
		var p listed
		if err := d.Decode(&p); err != nil {
			return nil, err
		}
		exports[p.ImportPath] = p.Export
		if folder, ours := strings.CutPrefix(p.ImportPath, modulePrefix); ours {
			m.packages[folder] = p
		}
	}
	m.importer = importer.ForCompiler(m.files, "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	return m, nil
})

func loadModule(t *testing.T) *module {
	t.Helper()
	m, err := listModule()
	must(t, err)
	// go test caches a result by what the test itself has opened, and cannot see what go list read.
	_, err = os.ReadDir("../..")
	must(t, err)
	for _, p := range m.packages {
		_, err := os.ReadDir(p.Dir)
		must(t, err)
	}
	return m
}

// source is a package with its unexported names and its syntax.
type source struct {
	*types.Package
	info  types.Info
	files []*ast.File
}

func (m *module) source(t *testing.T, folder string) *source {
	t.Helper()
	p := m.packages[folder]
	s := &source{info: types.Info{Types: map[ast.Expr]types.TypeAndValue{}, Instances: map[*ast.Ident]types.Instance{}}}
	for _, name := range slices.Concat(p.GoFiles, p.CgoFiles) {
		file, err := parser.ParseFile(m.files, filepath.Join(p.Dir, name), nil, parser.SkipObjectResolution)
		must(t, err)
		s.files = append(s.files, file)
	}
	// The package has compiled, so an error here comes from not running cgo.
	config := types.Config{Importer: m.importer, FakeImportC: true, Error: func(error) {}}
	s.Package, _ = config.Check(p.ImportPath, m.files, s.files, &s.info)
	return s
}

func (m *module) exported(t *testing.T, folder string) *types.Package {
	t.Helper()
	p, err := m.importer.Import(modulePrefix + folder)
	must(t, err)
	return p
}

func typeIn(t *testing.T, p *types.Package, name string) types.Type {
	t.Helper()
	object := p.Scope().Lookup(name)
	if object == nil {
		t.Fatalf("%s has no %s; if it was renamed, rename it in this test", p.Name(), name)
	}
	return object.Type()
}
