package control

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
)

var (
	// ErrNoServer is returned by Dial when nothing listens at the path.
	ErrNoServer = errors.New("no server")
	// ErrInUse is returned by Listen when another server has the path.
	ErrInUse = errors.New("in use")
	// ErrDisconnected is returned once a connection has ended, for whatever reason.
	ErrDisconnected = errors.New("disconnected")
	// ErrSilent is returned by CallPromptly when the server does not answer. The call may yet take effect.
	ErrSilent = errors.New("no answer")
	// ErrVersion is returned by Dial when the two ends share no version.
	ErrVersion = errors.New("the protocol versions cannot talk")
	// ErrDenied is returned by Dial when one end belongs to another user.
	ErrDenied = errors.New("access denied")
	// ErrMalformed is returned for a frame or a body that cannot be read.
	ErrMalformed = errors.New("malformed message")
	// ErrUnknownMethod is returned for a method that the server lacks.
	ErrUnknownMethod = errors.New("unknown method")
	// ErrLimit is returned for what exceeds the [Limits].
	ErrLimit = errors.New("over a limit")
)

// Error is a failure at the other end. It matches the sentinel of its code.
type Error struct {
	Code    string          `json:"code"`
	Message string          `json:"message"`
	Detail  json.RawMessage `json:"detail,omitempty"`

	sentinel error
}

func (e *Error) Error() string { return e.Message }
func (e *Error) Unwrap() error { return e.sentinel }

// Code names a sentinel error on the wire.
type Code struct {
	Name string
	Err  error
	// Detail, if set, returns what goes with an error that matches Err, or nil.
	Detail func(error) any
}

// Codes is in order of precedence, for errors that match several.
type Codes []Code

var ownCodes = Codes{
	{Name: "cancelled", Err: context.Canceled},
	{Name: "version", Err: ErrVersion},
	{Name: "denied", Err: ErrDenied},
	{Name: "malformed", Err: ErrMalformed},
	{Name: "unknown_method", Err: ErrUnknownMethod},
	{Name: "limit", Err: ErrLimit},
}

func (cs Codes) encode(err error) *Error {
	e := &Error{Code: "failed", Message: err.Error()}
	for _, c := range slices.Concat(cs, ownCodes) {
		if errors.Is(err, c.Err) {
			if e.Code = c.Name; c.Detail != nil {
				e.Detail, _ = marshal(c.Detail(err)) // the message says it all in words
			}
			break
		}
	}
	return e
}

func (cs Codes) decode(e *Error) error {
	for _, c := range slices.Concat(cs, ownCodes) {
		if c.Name == e.Code {
			e.sentinel = c.Err
			break
		}
	}
	return e
}
