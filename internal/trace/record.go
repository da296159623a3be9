package trace

import "fmt"

const (
	// formatVersion is what is written, and the newest that is read.
	formatVersion = 1
	// maxLine is the most bytes that a record may take.
	maxLine = 32 << 20
)

// Kind says what a record does.
type Kind uint8

// The kinds of record, and the fields of [Record] that each sets.
const (
	Declare     Kind = iota // Group, Model, Bytes, Expert
	Acquire                 // Consumer, Groups, and ID if HasID
	Release                 // ID
	Hint                    // Consumer, Groups
	Pin                     // Groups
	Unpin                   // Groups
	Priority                // Model, Priority
	Sleep                   // Model
	Wake                    // Model, Groups (nil for the whole model)
	Unload                  // Model
	EndConsumer             // Consumer
	version
	stopped
)

// keys holds the field that makes a record one of each kind.
var keys = [...]string{
	Declare: "group", Acquire: "acquire", Release: "release", Hint: "hint", Pin: "pin", Unpin: "unpin",
	Priority: "priority", Sleep: "sleep", Wake: "wake", Unload: "unload", EndConsumer: "end",
	version: "version", stopped: "stopped",
}

// String returns the field that marks the kind in a trace.
func (k Kind) String() string { return keys[k] }

// Record is one line of a trace. Groups go by their full names, such as "m/layers.0".
type Record struct {
	Kind     Kind
	Line     int
	Model    string
	Group    string
	Bytes    int64
	Expert   bool
	Groups   []string
	Consumer int64
	ID       uint64
	HasID    bool
	Priority int
}

// Error is a fault at one line of a trace.
type Error struct {
	Line int // from 1
	Err  error
}

func (e *Error) Error() string { return fmt.Sprintf("line %d: %v", e.Line, e.Err) }
func (e *Error) Unwrap() error { return e.Err }
