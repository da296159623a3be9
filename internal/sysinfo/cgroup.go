package sysinfo

import (
	"io/fs"
	"path"
	"slices"
	"strings"
)

// version names the files and figures of one version of the memory controller.
type version struct {
	limits    []string // files
	usage     string   // a file
	inherited string   // in memory.stat: the lowest limit of the parents, seen or not

	// In memory.stat. The file lists, unlike "file" or "cache", leave out shared
	// and locked memory, which the kernel cannot drop.
	reclaimable []string
}

var (
	v1 = &version{
		limits:      []string{"memory.limit_in_bytes"},
		usage:       "memory.usage_in_bytes",
		inherited:   "hierarchical_memory_limit",
		reclaimable: []string{"total_active_file", "total_inactive_file"},
	}
	v2 = &version{
		limits:      []string{"memory.max", "memory.high"},
		usage:       "memory.current",
		reclaimable: []string{"active_file", "inactive_file", "slab_reclaimable"},
	}
)

// cgroup is the folder of a group that holds this process.
type cgroup struct {
	version *version
	dir     string
}

// limits returns the group's limits, each with the room under it. A file that
// cannot be read sets no limit: most groups have none.
func (g cgroup) limits(root fs.FS) []Mem {
	stat, _ := readFigures(root, path.Join(g.dir, "memory.stat"))
	used, _ := readCount(root, path.Join(g.dir, g.version.usage))
	for _, key := range g.version.reclaimable {
		used = max(used-stat[key], 0)
	}

	var limits []Mem
	add := func(file string, limit int64) {
		limits = append(limits, Mem{Total: limit, Available: max(limit-used, 0), Limit: path.Join("/", g.dir, file)})
	}
	for _, file := range g.version.limits {
		if limit, ok := readCount(root, path.Join(g.dir, file)); ok {
			add(file, limit)
		}
	}
	if limit, ok := stat[g.version.inherited]; ok {
		add("memory.stat", limit)
	}
	return limits
}

// cgroups returns this process's memory groups and all their visible parents.
func cgroups(root fs.FS) []cgroup {
	member := memberships(root)
	var groups []cgroup
	for _, m := range mounts(root) {
		own, ok := member[m.version]
		if !ok {
			continue
		}
		// A container's mount shows only a subtree, perhaps not even ours.
		below, ok := strings.CutPrefix(own+"/", strings.TrimSuffix(m.subtree, "/")+"/")
		if !ok || slices.Contains(strings.Split(below, "/"), "..") {
			continue
		}
		for dir := path.Clean("/" + below); ; dir = path.Dir(dir) {
			groups = append(groups, cgroup{m.version, path.Join(".", m.point, dir)})
			if dir == "/" {
				break
			}
		}
	}
	return groups
}

// memberships returns this process's group in each hierarchy, from lines such as
// "4:memory:/docker/1f3a" and "0::/user.slice".
func memberships(root fs.FS) map[*version]string {
	text, _ := fs.ReadFile(root, "proc/self/cgroup") // absent without cgroups
	member := map[*version]string{}
	for line := range strings.SplitSeq(string(text), "\n") {
		switch f := strings.SplitN(line, ":", 3); {
		case len(f) < 3:
		case f[1] == "":
			member[v2] = f[2]
		case hasMemory(f[1]):
			member[v1] = f[2]
		}
	}
	return member
}

// mount shows a subtree of a hierarchy at a mount point.
type mount struct {
	version        *version
	subtree, point string
}

// unescape undoes the kernel's escapes in mountinfo.
var unescape = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace

// mounts returns the mounts that may hold a memory controller, from lines such as
// "40 36 0:36 /docker/1f3a /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory".
func mounts(root fs.FS) []mount {
	text, err := fs.ReadFile(root, "proc/self/mountinfo")
	if err != nil {
		return []mount{{v2, "/", "/sys/fs/cgroup"}, {v1, "/", "/sys/fs/cgroup/memory"}}
	}
	var found []mount
	for line := range strings.Lines(string(text)) {
		before, after, _ := strings.Cut(line, " - ")
		switch where, what := strings.Fields(before), strings.Fields(after); {
		case len(where) < 5 || len(what) < 2:
		case what[0] == "cgroup2":
			found = append(found, mount{v2, unescape(where[3]), unescape(where[4])})
		case what[0] == "cgroup" && hasMemory(what[len(what)-1]):
			found = append(found, mount{v1, unescape(where[3]), unescape(where[4])})
		}
	}
	return found
}

func hasMemory(list string) bool { return slices.Contains(strings.Split(list, ","), "memory") }
