package sysinfo

import (
	"maps"
	"strings"
	"testing"
	"testing/fstest"
)

type files map[string]string

func tree(layers ...files) fstest.MapFS {
	all := files{}
	for _, layer := range layers {
		maps.Copy(all, layer)
	}
	root := fstest.MapFS{}
	for name, text := range all {
		root[name] = &fstest.MapFile{Data: []byte(text)}
	}
	return root
}

func TestMemory(t *testing.T) {
	const cg = "sys/fs/cgroup/"
	machine := files{
		"proc/meminfo":        "MemTotal: 1000 kB\nMemFree: 100 kB\nMemAvailable: 800 kB\n",
		"proc/self/cgroup":    "0::/pod/app\n",
		"proc/self/mountinfo": "1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:2 / /sys/fs/cgroup rw shared:4 - cgroup2 none rw\n",
	}
	unlimited := Mem{1000 << 10, 800 << 10, "/proc/meminfo"}
	dockerV1 := "3 1 0:3 /docker/1f /sys/fs/cgroup/memory ro - cgroup cgroup rw,cpu,memory\n"

	for name, tc := range map[string]struct {
		files files
		want  Mem
	}{
		"no limit": {files{cg + "pod/app/memory.max": "max\n"}, unlimited},
		"no MemAvailable": {
			files{"proc/meminfo": "MemTotal: 100 kB\nMemFree: 1 kB\nActive(file): 2 kB\nInactive(file): 4 kB\nSReclaimable: 8 kB\n"},
			Mem{100 << 10, 15 << 10, "/proc/meminfo"},
		},
		"cache is free, shared memory is not": {files{
			cg + "pod/app/memory.max":     "9000\n",
			cg + "pod/app/memory.current": "8900\n",
			cg + "pod/app/memory.stat":    "file 8000\nshmem 1000\nactive_file 3000\ninactive_file 4000\nslab_reclaimable 50\n",
		}, Mem{9000, 7150, "/" + cg + "pod/app/memory.max"}},
		"high under max, and passed": {files{
			cg + "pod/app/memory.max":     "9000\n",
			cg + "pod/app/memory.high":    "5000\n",
			cg + "pod/app/memory.current": "6000\n",
		}, Mem{5000, 0, "/" + cg + "pod/app/memory.high"}},
		"a sibling fills the parent": {files{
			cg + "pod/app/memory.max": "5000\n",
			cg + "pod/memory.max":     "9000\n",
			cg + "pod/memory.current": "8000\n",
		}, Mem{5000, 1000, "/" + cg + "pod/memory.max"}},
		"a tighter parent, full of cache": {files{
			cg + "pod/app/memory.max": "20000\n",
			cg + "pod/memory.max":     "9000\n",
			cg + "pod/memory.current": "8900\n",
			cg + "pod/memory.stat":    "active_file 3000\ninactive_file 5000\n",
		}, Mem{9000, 8100, "/" + cg + "pod/memory.max"}},
		"the machine has less room": {files{cg + "pod/memory.max": "900000\n"}, Mem{900000, 800 << 10, "/proc/meminfo"}},
		"own namespace": {
			files{"proc/self/cgroup": "0::/\n", cg + "memory.max": "7000\n"},
			Mem{7000, 7000, "/" + cg + "memory.max"},
		},
		"outside the namespace": {files{"proc/self/cgroup": "0::/../other\n", cg + "memory.max": "7000\n"}, unlimited},
		"another group's mount": {
			files{"proc/self/mountinfo": "2 1 0:2 /po /sys/fs/cgroup rw - cgroup2 none rw\n", cg + "memory.max": "7000\n"},
			unlimited,
		},
		"a space in the mount point": {
			files{"proc/self/mountinfo": `2 1 0:2 /pod /my\040groups rw - cgroup2 none rw`, "my groups/app/memory.max": "7000\n"},
			Mem{7000, 7000, "/my groups/app/memory.max"},
		},
		"v1 container": {files{
			"proc/self/cgroup":                  "4:cpu,memory:/docker/1f\n0::/\n",
			"proc/self/mountinfo":               dockerV1,
			cg + "memory/memory.limit_in_bytes": "9000\n",
			cg + "memory/memory.usage_in_bytes": "8000\n",
			cg + "memory/memory.stat":           "active_file 1\ntotal_active_file 2000\ntotal_inactive_file 3000\nhierarchical_memory_limit 9000\n",
		}, Mem{9000, 6000, "/" + cg + "memory/memory.limit_in_bytes"}},
		"v1 hidden parent": {files{
			"proc/self/cgroup":                  "4:memory:/docker/1f\n",
			"proc/self/mountinfo":               dockerV1,
			cg + "memory/memory.limit_in_bytes": "9223372036854771712\n",
			cg + "memory/memory.stat":           "hierarchical_memory_limit 4000\n",
		}, Mem{4000, 4000, "/" + cg + "memory/memory.stat"}},
		"garbage": {files{
			"proc/self/cgroup":     "x\n\n0::/pod\n",
			cg + "pod/memory.max":  "-5\n",
			cg + "pod/memory.high": "",
			cg + "pod/memory.stat": "a\n\nb c\n",
		}, unlimited},
	} {
		t.Run(name, func(t *testing.T) {
			if got, err := memory(tree(machine, tc.files)); err != nil || got != tc.want {
				t.Errorf("got %+v, %v; want %+v", got, err, tc.want)
			}
		})
	}

	t.Run("no mountinfo", func(t *testing.T) {
		root := tree(machine, files{cg + "pod/memory.max": "7000\n"})
		delete(root, "proc/self/mountinfo")
		if got, err := memory(root); err != nil || got.Total != 7000 {
			t.Errorf("got %+v, %v; want the limit at the usual mount point", got, err)
		}
	})
}

func TestUnreadableProc(t *testing.T) {
	for _, f := range []files{{}, {"proc/meminfo": "MemTotal: lots\n"}, {"proc/meminfo": "MemTotal: 9223372036854775807 kB\n"}} {
		if _, err := memory(tree(f)); err == nil || !strings.Contains(err.Error(), "set the RAM budget") {
			t.Errorf("memory(%q): got %v, want an error with a remedy", f, err)
		}
	}
	if _, err := process(tree()); err == nil {
		t.Error("process succeeded without /proc")
	}
}

func TestProcess(t *testing.T) {
	const smaps = `1000-2000 rw-p 00000000 00:00 0 [heap]
Rss: 1 kB
Anonymous: 1 kB
VmFlags: rd wr mr mw me ac
2000-3000 rw-p 00000000 00:00 0
Rss: 2 kB
3000-4000 rw-p 00000000 08:01 77 /my models/a
Rss: 20 kB
Anonymous: 4 kB
4000-5000 r--s 00000000 08:01 78 /b
Rss: 32 kB
5000-6000 rw-s 00000000 00:01 79 /memfd:ring (deleted)
Rss: 64 kB
6000-7000 rw-s 00000000 00:00 0
Rss: 128 kB
`
	for status, want := range map[string]Proc{
		"Name:\tx\nRssAnon:\t 1 kB\nRssFile:\t 2 kB\nRssShmem:\t 3 kB\n": {Anon: 1 << 10, Shared: 3 << 10, File: 2 << 10},
		"Name:\tx\nVmRSS:\t 247 kB\n":                                    {Anon: 7 << 10, Shared: 192 << 10, File: 48 << 10},
	} {
		got, err := process(tree(files{"proc/self/status": status, "proc/self/smaps": smaps}))
		if err != nil || got != want {
			t.Errorf("status %q: got %+v, %v; want %+v", status, got, err, want)
		}
	}
}

func TestRunningSystem(t *testing.T) {
	if m, err := Memory(); err != nil || m.Total <= 0 || m.Available > m.Total || m.Limit == "" {
		t.Errorf("Memory() = %+v, %v", m, err)
	}
	if p, err := Process(); err != nil || p.Anon <= 0 {
		t.Errorf("Process() = %+v, %v", p, err)
	}
}
