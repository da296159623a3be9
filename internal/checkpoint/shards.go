package checkpoint

import (
	"fmt"
	"regexp"
	"strconv"
)

var shardPattern = regexp.MustCompile(`^(.*[-_.])([0-9]{1,9})([-_]of[-_]([0-9]{1,9})(?:\..*)?)$`)

// series identifies the files named PREFIX00001-of-00003.EXT and so on.
type series struct {
	prefix, suffix string
	count          int
}

// shard is the name of one file of a series.
type shard struct {
	series
	number, digits int
}

func parseShard(name string) (shard, bool) {
	m := shardPattern.FindStringSubmatch(name)
	if m == nil {
		return shard{}, false
	}
	number, _ := strconv.Atoi(m[2]) // the pattern admits only what fits
	count, _ := strconv.Atoi(m[4])
	return shard{series{m[1], m[3], count}, number, len(m[2])}, count > 0 && number <= count
}

func (s series) stem() string { return s.prefix[:len(s.prefix)-1] }

// names returns the name of every shard of the series, given those that were found.
func (s series) names(found []shard) (names []string, warnings []string, err error) {
	if s.count > maxShards {
		return nil, nil, refuse(splitModel, "%d shards are more than the limit of %d", s.count, maxShards)
	}
	digits, byNumber := found[0].digits, make(map[int]int, len(found))
	for _, f := range found {
		digits, byNumber[f.number] = min(digits, f.digits), f.digits
	}
	name := func(number int) string {
		return fmt.Sprintf("%s%0*d%s", s.prefix, max(digits, byNumber[number]), number, s.suffix)
	}
	// Most series count from 1. Of those that count from 0, some end at the
	// count and some before it.
	first, last := 1, s.count
	if byNumber[0] > 0 {
		first = 0
		if byNumber[last] == 0 {
			warnings = append(warnings, fmt.Sprintf("shards count from 0 and have no index: if the model has a %s, it is missing", name(last)))
			last--
		}
	}
	for number := first; number <= last; number++ {
		names = append(names, name(number))
	}
	return names, warnings, nil
}
