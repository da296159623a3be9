package main

import (
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/internal/home"
)

// modelConfig is a model to load at the start.
type modelConfig struct {
	path, name string
	priority   int64
	warm, pin  bool
}

// modelTables accepts both of TOML's ways to write a list of tables.
func modelTables(value any) (tables []map[string]any, err error) {
	errShape := errors.New(`start each model with a line [[models]], followed by path = "..."`)
	switch list := value.(type) {
	case nil:
		return nil, nil
	case []map[string]any:
		return list, nil
	case []any:
		for _, item := range list {
			table, ok := item.(map[string]any)
			if !ok {
				return nil, errShape
			}
			tables = append(tables, table)
		}
		return tables, nil
	}
	return nil, errShape
}

// parseModel returns m with what a [[models]] table says.
func (s flagSettings) parseModel(m modelConfig, table map[string]any) (modelConfig, error) {
	setters := map[string]func(any) error{
		"path":     setter(&m.path, "text in quotes"),
		"name":     setter(&m.name, "text in quotes"),
		"priority": setter(&m.priority, "a whole number"),
		"warm":     setter(&m.warm, "true or false"),
		"pin":      setter(&m.pin, "true or false"),
	}
	for _, key := range sortedKeys(table) {
		switch set := setters[key]; {
		case set != nil:
			if err := set(table[key]); err != nil {
				return m, fmt.Errorf("%s = %#v: %w", key, table[key], err)
			}
		case s[key] != nil:
			return m, fmt.Errorf("%q is a key of the store; move it above the first [[models]]", key)
		default:
			return m, unknownKey(key, sortedKeys(setters))
		}
	}
	if m.path == "" {
		return m, errors.New(`it has no path; add path = "..."`)
	}
	var err error
	m.path, err = home.Expand(m.path)
	return m, err
}

func setter[T any](dst *T, kind string) func(any) error {
	return func(value any) error {
		typed, ok := value.(T)
		if !ok {
			return fmt.Errorf("use %s", kind)
		}
		*dst = typed
		return nil
	}
}
