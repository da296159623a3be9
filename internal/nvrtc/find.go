package nvrtc

import (
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tierstore/tierstore/internal/home"
)

// Env names the variable that says which library to use: its file or its
// folder, or "off" for none. When it is set, no other place is searched.
const Env = "TIERSTORE_NVRTC"

// ErrNotFound means that no NVRTC suits.
var ErrNotFound = errors.New("no usable NVRTC")

// Need says which libraries will do. The zero value takes any.
type Need struct {
	Arch     int // a compute capability that it must know
	MaxMajor int // the driver's major version: it loads no code from a later one
}

// Find returns the first library that meets need. Unless [Env] is set it tries
// what the process has loaded, the loader's path, the toolkit, and pip's packages.
func Find(need Need) (*Library, error) {
	switch place, _ := home.Expand(os.Getenv(Env)); place { // without a home folder, the error shows the ~
	case "":
		return first(candidates, need)
	case "off":
		return nil, fmt.Errorf("%w: %s is off", ErrNotFound, Env)
	default:
		return FindIn(place, need)
	}
}

// FindIn is Find for one place: a library, its folder, or a toolkit or
// site-packages folder that holds it.
func FindIn(place string, need Need) (*Library, error) {
	path, err := filepath.Abs(place)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotFound, err)
	}
	paths := []string{path}
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		paths = libraries(path, ".", "lib64", "lib", pipFolders)
	}
	l, err := first(slices.Values(paths), need)
	if err != nil {
		return nil, fmt.Errorf("in %s: %w", place, err)
	}
	return l, nil
}

func first(names iter.Seq[string], need Need) (*Library, error) {
	var reasons []string
	for name := range names {
		l, err := open(name)
		if err == nil {
			err = need.check(l)
		}
		if err == nil {
			return l, nil
		}
		// That the loader lacks a name which we only guessed is no news.
		if (l != nil || filepath.IsAbs(name)) && !slices.Contains(reasons, err.Error()) {
			reasons = append(reasons, err.Error())
		}
	}
	const remedy = "install the CUDA toolkit or pip's nvidia-cuda-nvrtc-cu12, or set " + Env + " to a libnvrtc.so"
	return nil, fmt.Errorf("%w: %s", ErrNotFound, strings.Join(append(reasons, remedy), "; "))
}

func (n Need) check(l *Library) error {
	switch {
	case n.Arch != 0 && !slices.Contains(l.archs, n.Arch):
		return fmt.Errorf("%s (%d.%d) does not know sm_%d", l.Path, l.Major, l.Minor, n.Arch)
	case n.MaxMajor != 0 && l.Major > n.MaxMajor:
		return fmt.Errorf("%s (%d.%d) is newer than a driver for CUDA %d", l.Path, l.Major, l.Minor, n.MaxMajor)
	}
	return nil
}

// candidates yields names for dlopen, and searches each place only when those before it have failed.
func candidates(yield func(string) bool) {
	for _, place := range []func() []string{inProcess, onLoaderPath, inToolkits, inPython} {
		for _, name := range place() {
			if !yield(name) {
				return
			}
		}
	}
}

func inProcess() (paths []string) {
	mappings, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(mappings)) {
		if strings.Contains(line, "/libnvrtc.so") {
			paths = append(paths, strings.TrimSpace(line[strings.IndexByte(line, '/'):]))
		}
	}
	return slices.Compact(paths)
}

func onLoaderPath() []string {
	return []string{"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2", "libnvrtc.so"}
}

func inToolkits() (paths []string) {
	for _, root := range []string{os.Getenv("CUDA_HOME"), os.Getenv("CUDA_PATH"), "/usr/local/cuda", os.Getenv("CONDA_PREFIX")} {
		paths = append(paths, libraries(root, "lib64", "lib")...)
	}
	return paths
}

// pipFolders matches nvidia/cuda_nvrtc/lib, and from CUDA 13 on nvidia/cu13/lib.
const pipFolders = "nvidia/cu*/lib"

func inPython() (paths []string) {
	args, _ := os.ReadFile("/proc/self/cmdline")
	invoked, _, _ := strings.Cut(string(args), "\x00")
	executable, _ := os.Executable()
	prefixes := []string{
		os.Getenv("VIRTUAL_ENV"), os.Getenv("CONDA_PREFIX"),
		pythonPrefix(invoked), pythonPrefix(executable), pythonPrefix("python3"),
	}
	if local, err := home.Expand("~/.local"); err == nil {
		prefixes = append(prefixes, local)
	}
	const packages = "python3*/*-packages/" + pipFolders
	for _, prefix := range prefixes {
		paths = append(paths, libraries(prefix, "lib/"+packages, "lib64/"+packages, "local/lib/"+packages)...)
	}
	return paths
}

// pythonPrefix returns the folder above a Python's bin, or "" for another program.
// It follows no link, since a virtual environment's interpreter is one.
func pythonPrefix(command string) string {
	path, err := exec.LookPath(command)
	if err != nil || !strings.HasPrefix(filepath.Base(path), "python") {
		return ""
	}
	return filepath.Join(path, "..", "..")
}

// libraries lists the NVRTCs in the folders under root that match the patterns, the highest major version first.
func libraries(root string, patterns ...string) (paths []string) {
	dir, err := filepath.Abs(root)
	if root == "" || err != nil {
		return nil
	}
	for _, pattern := range patterns {
		matches, _ := fs.Glob(os.DirFS(dir), filepath.Join(pattern, "libnvrtc.so*"))
		for _, match := range matches {
			paths = append(paths, filepath.Join(dir, match))
		}
	}
	slices.SortStableFunc(paths, func(a, b string) int { return strings.Compare(filepath.Base(b), filepath.Base(a)) })
	return paths
}
