// Package home reads the ~ of a path that no shell has seen, as in --flag=~/x, a config file or a unit's environment.
package home

import (
	"fmt"
	"os"
	"os/user"
	"strings"
)

// Expand replaces a leading ~ or ~user with that home folder. Like a shell, it
// takes ~name for a file's name if there is no such user. With an error, it returns path as it is.
func Expand(path string) (string, error) {
	first, _, _ := strings.Cut(path, "/")
	name, ok := strings.CutPrefix(first, "~")
	if !ok {
		return path, nil
	}
	rest := path[len(first):]
	if name != "" {
		if u, err := user.Lookup(name); err == nil {
			return u.HomeDir + rest, nil
		}
		return path, nil
	}
	dir, err := os.UserHomeDir()
	if err != nil {
		return path, fmt.Errorf("%s starts with ~, but %w; set it, or write the path in full", path, err)
	}
	return dir + rest, nil
}
