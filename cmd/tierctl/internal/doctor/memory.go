package doctor

import (
	"fmt"
	"io/fs"
	"strconv"
	"strings"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/sysinfo"
)

const (
	hugePagesFile = "sys/kernel/mm/transparent_hugepage/enabled"
	mappingsFile  = "proc/sys/vm/max_map_count"

	// usualMappings is the kernel's default. Each block in RAM can take one mapping.
	usualMappings = 65530
	// littleMemory leaves a default budget too small for staging at full speed.
	littleMemory = 2 << 30
)

func checkHugePages(root fs.FS) Check {
	const name = "huge pages"
	text, err := fs.ReadFile(root, hugePagesFile)
	_, rest, _ := strings.Cut(string(text), "[")
	mode, _, found := strings.Cut(rest, "]")
	if err != nil || !found {
		return skipped(name, "/"+hugePagesFile+" gives no mode")
	}
	c := passed(name, "transparent huge pages: %s", mode)
	if mode == "never" {
		return c.warn("RAM is slower to take and pin without them; as root, run: echo madvise > /" + hugePagesFile)
	}
	return c
}

func checkMemory(mem sysinfo.Mem, err error) Check {
	const name = "memory"
	if err != nil {
		return warning(name, err.Error(), "give --ram in bytes")
	}
	c := passed(name, "%s free of %s, by %s", size.Format(mem.Available), size.Format(mem.Total), mem.Limit)
	switch {
	case mem.Available >= max(littleMemory, mem.Total/10):
		return c
	case strings.HasPrefix(mem.Limit, "/proc/"):
		return c.warn("stop what holds the rest, or add RAM: the default RAM budget is half of what is free")
	}
	return c.warn("raise the cgroup's limit, as with docker run --memory: the default RAM budget is half of what is free")
}

func checkMappings(root fs.FS) Check {
	const name = "mappings"
	text, _ := fs.ReadFile(root, mappingsFile) // no text is no number
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return skipped(name, "/"+mappingsFile+" gives no number")
	}
	c := passed(name, "vm.max_map_count is %d", n)
	if n < usualMappings {
		return c.warn(fmt.Sprintf("a model of many experts can run out; as root, run: sysctl -w vm.max_map_count=%d", 1<<20))
	}
	return c
}
