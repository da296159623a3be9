package sysinfo

import (
	"io/fs"
	"math"
	"strconv"
	"strings"
)

// readFigures reads a file of named figures, one a line, and skips other lines.
func readFigures(root fs.FS, name string) (map[string]int64, error) {
	text, err := fs.ReadFile(root, name)
	if err != nil {
		return nil, err
	}
	figures := map[string]int64{}
	for line := range strings.Lines(string(text)) {
		if key, n, ok := parseFigure(strings.Fields(line)); ok {
			figures[key] = n
		}
	}
	return figures, nil
}

// parseFigure reads the words of a line such as "MemFree: 12 kB" or "file 4096".
func parseFigure(words []string) (key string, n int64, ok bool) {
	if len(words) < 2 {
		return "", 0, false
	}
	n, ok = parseCount(words[1])
	if len(words) > 2 && words[2] == "kB" {
		n, ok = n<<10, ok && n <= math.MaxInt64>>10
	}
	return strings.TrimSuffix(words[0], ":"), n, ok
}

// readCount reads a file that holds one number. It reports false for a missing
// file and for "max".
func readCount(root fs.FS, name string) (int64, bool) {
	text, err := fs.ReadFile(root, name)
	if err != nil {
		return 0, false
	}
	return parseCount(strings.TrimSpace(string(text)))
}

func parseCount(text string) (int64, bool) {
	n, err := strconv.ParseInt(text, 10, 64)
	return n, err == nil && n >= 0
}
