package sysinfo

import (
	"fmt"
	"io/fs"
	"os"
	"strings"
)

// Proc is a process's resident memory, by kind.
type Proc struct {
	Anon   int64 // private: heaps, stacks and anonymous mappings
	Shared int64 // shared anonymous mappings, memfds and tmpfs files
	File   int64 // mapped pages of other files, which belong to the page cache
}

// Process returns this process's resident memory.
func Process() (Proc, error) { return process(os.DirFS("/")) }

func process(root fs.FS) (Proc, error) {
	status, _ := readFigures(root, "proc/self/status") // smaps is tried next
	if anon, ok := status["RssAnon"]; ok {
		return Proc{Anon: anon, Shared: status["RssShmem"], File: status["RssFile"]}, nil
	}
	smaps, err := fs.ReadFile(root, "proc/self/smaps")
	if err != nil {
		return Proc{}, fmt.Errorf("cannot measure this process's memory: %w; mount /proc", err)
	}
	return sumMappings(string(smaps)), nil
}

// sumMappings adds up smaps, for old kernels and sandboxes whose status does not
// split resident memory. Each mapping there is a heading and then its figures.
func sumMappings(smaps string) Proc {
	var p Proc
	kind := &p.Anon // of the current mapping
	for line := range strings.Lines(smaps) {
		words := strings.Fields(line)
		if len(words) >= 5 && !strings.HasSuffix(words[0], ":") {
			kind = p.kindOf(words[1], strings.Join(words[5:], " "))
			continue
		}
		switch key, n, ok := parseFigure(words); {
		case ok && key == "Rss":
			*kind += n
		case ok && key == "Anonymous": // of Rss, the private copies of a file's pages
			*kind -= n
			p.Anon += n
		}
	}
	return p
}

// kindOf returns the field for a mapping with the given permissions and name.
func (p *Proc) kindOf(permissions, name string) *int64 {
	for _, prefix := range []string{"/dev/zero", "/dev/shm/", "/memfd:", "/SYSV"} {
		if strings.HasPrefix(name, prefix) {
			return &p.Shared
		}
	}
	switch {
	case strings.HasPrefix(name, "/"):
		return &p.File
	case strings.HasSuffix(permissions, "s"):
		return &p.Shared
	}
	return &p.Anon
}
