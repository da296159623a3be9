package main

import (
	"fmt"
	"slices"
	"strings"
)

func unknownKey(key string, known []string) error {
	lower := strings.ToLower(key)
	nearest := slices.MinFunc(known, func(a, b string) int { return editDistance(lower, a) - editDistance(lower, b) })
	return fmt.Errorf("unknown key %q; the nearest known one is %q", key, nearest)
}

// editDistance counts the insertions, deletions and replacements of bytes that turn a into b.
func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
