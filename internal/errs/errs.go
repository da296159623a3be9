// Package errs has the errors that several parts of a store return. Package tiered exports and documents them.
package errs

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/text"
)

// The kinds.
var (
	ErrClosed   = errors.New("closed")
	ErrNotFound = errors.New("not found")
	ErrArgument = errors.New("invalid argument")
	ErrTooLarge = errors.New("too large for the budget")
	ErrBusy     = errors.New("busy")
	ErrLeased   = errors.New("still leased")
	ErrReleased = errors.New("the lease was released")
)

// What was closed.
var (
	ErrStoreClosed    = fmt.Errorf("the store is %w", ErrClosed)
	ErrConsumerClosed = fmt.Errorf("the consumer is %w", ErrClosed)
)

// Unloaded is the error of a call on a model after its Unload.
func Unloaded(model string) error {
	return fmt.Errorf("the model %s is %w: it was unloaded", Quote(model), ErrClosed)
}

// Leased names the leases that keep what from being done. With none it returns nil.
func Leased(what string, leases []string) error {
	if len(leases) == 0 {
		return nil
	}
	return fmt.Errorf("%s is %w: %s; release them and try again", what, ErrLeased, Summarize(leases))
}

// TooLargeError says what budget a call needs.
type TooLargeError struct {
	Tier           string
	Budget, Needed int64
	Message        string
}

func (e *TooLargeError) Error() string { return e.Message }
func (e *TooLargeError) Unwrap() error { return ErrTooLarge }

// TooLarge says that what needs a greater budget of a tier, or else the remedy.
func TooLarge(what, tier string, budget, needed int64, remedy string) error {
	return &TooLargeError{tier, budget, needed, fmt.Sprintf(
		"%s can never fit the %s budget of %s: the least budget that works is %s (%d bytes); raise it, or %s",
		what, tier, size.Format(budget), size.FormatUp(needed), needed, remedy)}
}

// Quote makes a name from outside fit for a message.
func Quote(name string) string { return `"` + text.Safe(name) + `"` }

// Summarize joins the first few of many names.
func Summarize(names []string) string {
	const most = 6
	if len(names) > most {
		names = append(slices.Clip(names[:most]), fmt.Sprintf("and %d more", len(names)-most))
	}
	return strings.Join(names, ", ")
}
