package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/BurntSushi/toml"
	"github.com/spf13/pflag"

	"github.com/tierstore/tierstore/internal/text"
)

// flagSettings are flags, by name, that the environment and a config file can set too.
// Each source fills in only what is not set yet, so the first one applied wins.
type flagSettings map[string]*pflag.Flag

func settingsOf(flags *pflag.FlagSet) flagSettings {
	s := flagSettings{}
	flags.VisitAll(func(f *pflag.Flag) { s[f.Name] = f })
	delete(s, "help")
	return s
}

func (s flagSettings) fill(name, value string) error {
	f := s[name]
	if f.Changed {
		return nil
	}
	f.Changed = true
	if f.Value.Type() != "string" { // a path may end in anything; the rest may carry the CR of an env file
		value = strings.TrimSpace(value)
	}
	err := f.Value.Set(value)
	if err != nil && f.Value.Type() == "bool" {
		return errors.New("use true or false")
	}
	return cmp.Or(err, expandFlag(f))
}

// applyEnvironment reads --log-stats from TIERSTORE_LOG_STATS, and so on.
func (s flagSettings) applyEnvironment() error {
	for _, name := range sortedKeys(s) {
		variable := "TIERSTORE_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		if value := os.Getenv(variable); strings.TrimSpace(value) != "" {
			if err := s.fill(name, value); err != nil {
				return fmt.Errorf("%s=%s: %w", variable, value, err)
			}
		}
	}
	return nil
}

// applyFile reads a TOML file whose keys are the flags' names, and returns its [[models]].
func (s flagSettings) applyFile(path string) (models []map[string]any, err error) {
	file, err := readTOML(path)
	if err != nil {
		return nil, err
	}
	known := append(slices.DeleteFunc(sortedKeys(s), func(name string) bool { return name == "config" }), "models")
	for _, key := range sortedKeys(file) {
		if !slices.Contains(known, key) {
			return nil, unknownKey(key, known)
		}
		if key == "models" {
			continue
		}
		value, ok := spell(file[key])
		if list, isList := file[key].([]any); isList && key == "device" {
			value, ok = spellList(list)
		}
		if !ok {
			return nil, fmt.Errorf("%s takes one value, as --%s does", key, key)
		}
		if err := s.fill(key, value); err != nil {
			return nil, fmt.Errorf("%s = %#v: %w", key, file[key], err)
		}
	}
	return modelTables(file["models"])
}

// spell writes a single value of TOML as a flag would take it.
func spell(value any) (string, bool) {
	switch value := value.(type) {
	case float64:
		return strconv.FormatFloat(value, 'f', -1, 64), true
	case string, bool, int64:
		return fmt.Sprint(value), true
	}
	return "", false
}

// spellList joins values with commas.
func spellList(list []any) (string, bool) {
	words := make([]string, len(list))
	for i, value := range list {
		var ok bool
		if words[i], ok = spell(value); !ok {
			return "", false
		}
	}
	return strings.Join(words, ","), true
}

func readTOML(path string) (table map[string]any, err error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err) // the caller names the file
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxConfigBytes+1))
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	if len(data) > maxConfigBytes {
		return nil, errors.New("it is over 1 MiB; name a file of settings in TOML")
	}
	data = text.Decode(data)
	if err := checkShape(string(data)); err != nil {
		return nil, err
	}
	if err := toml.Unmarshal(data, &table); err != nil {
		return nil, fmt.Errorf(`%w; the file must be TOML in UTF-8, with text in quotes, as in vram = "20GiB"`, err)
	}
	return table, nil
}

func sortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }
