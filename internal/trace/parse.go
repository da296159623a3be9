package trace

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"reflect"
	"regexp"
	"strings"
	"unicode/utf8"
)

// maxGroupBytes is far above any real group, and keeps sums of sizes from overflowing soon.
const maxGroupBytes = 1 << 50

// fields is a line as JSON. A field that is absent or null stays nil.
type fields struct {
	Version  *int      `json:"version"`
	Stopped  *string   `json:"stopped"`
	Group    *string   `json:"group"`
	Acquire  *[]string `json:"acquire"`
	Release  *uint64   `json:"release"`
	Hint     *[]string `json:"hint"`
	Pin      *[]string `json:"pin"`
	Unpin    *[]string `json:"unpin"`
	Priority *int      `json:"priority"`
	Sleep    *string   `json:"sleep"`
	Wake     *string   `json:"wake"`
	Unload   *string   `json:"unload"`
	End      *int64    `json:"end"`

	Bytes    *float64 `json:"bytes"` // exact up to maxGroupBytes, and takes the 1e6 and 12.0 of scripts
	Model    *string  `json:"model"`
	Expert   *bool    `json:"expert"`
	Groups   []string `json:"groups"`
	Consumer int64    `json:"consumer"`
	ID       *uint64  `json:"id"`
}

var expertName = regexp.MustCompile(`(^|[./])experts\.\d+$`)

func parse(text []byte) (Record, error) {
	if err := checkText(text); err != nil {
		return Record{}, err
	}
	var f fields
	err := json.Unmarshal(text, &f)
	// First, since a newer version may have changed what the other fields hold.
	if f.Version != nil && *f.Version > formatVersion {
		return Record{}, fmt.Errorf("the trace has format version %d, and this build reads up to %d; use a newer build", *f.Version, formatVersion)
	}
	if err != nil {
		return Record{}, explain(err)
	}
	return f.record()
}

func (f *fields) record() (Record, error) {
	rec := Record{Consumer: f.Consumer, Groups: f.Groups}
	var kind []Kind
	for k, present := range [...]bool{
		Declare:     take(&rec.Group, f.Group),
		Acquire:     take(&rec.Groups, f.Acquire),
		Release:     take(&rec.ID, f.Release),
		Hint:        take(&rec.Groups, f.Hint),
		Pin:         take(&rec.Groups, f.Pin),
		Unpin:       take(&rec.Groups, f.Unpin),
		Priority:    take(&rec.Priority, f.Priority),
		Sleep:       take(&rec.Model, f.Sleep),
		Wake:        take(&rec.Model, f.Wake),
		Unload:      take(&rec.Model, f.Unload),
		EndConsumer: take(&rec.Consumer, f.End),
		version:     f.Version != nil,
		stopped:     f.Stopped != nil,
	} {
		if present {
			kind = append(kind, Kind(k))
		}
	}
	if len(kind) == 0 {
		return rec, fmt.Errorf("the record needs one of the fields %s", strings.Join(keys[:version], ", "))
	}
	if len(kind) > 1 && kind[1] != version {
		return rec, fmt.Errorf("the record has both %q and %q; give each a line of its own", kind[0], kind[1])
	}
	switch rec.Kind = kind[0]; {
	case f.Version != nil && *f.Version < 1:
		return rec, fmt.Errorf("there is no format version %d; the first is 1", *f.Version)
	case rec.Kind == Declare:
		return f.declaration(rec)
	case rec.Kind == Acquire:
		rec.HasID = take(&rec.ID, f.ID)
	case rec.Kind == Priority && !take(&rec.Model, f.Model):
		return rec, errors.New(`a priority needs its "model"`)
	}
	return rec, nil
}

func (f *fields) declaration(rec Record) (Record, error) {
	switch n := f.Bytes; {
	case rec.Group == "":
		return rec, errors.New(`the group has no name; name it like "model/layers.0"`)
	case n == nil:
		return rec, fmt.Errorf(`the group %.200q needs its size in "bytes"`, rec.Group)
	case *n < 0 || *n > maxGroupBytes || *n != math.Trunc(*n):
		return rec, fmt.Errorf(`"bytes" is %v, and must be a whole number from 0 to %d`, *n, int64(maxGroupBytes))
	}
	rec.Bytes = int64(*f.Bytes)
	if model, _, found := strings.Cut(rec.Group, "/"); !take(&rec.Model, f.Model) && found {
		rec.Model = model
	}
	if !take(&rec.Expert, f.Expert) {
		rec.Expert = expertName.MatchString(rec.Group)
	}
	return rec, nil
}

// take copies a field that is present, and reports whether it was.
func take[T any](dst, field *T) bool {
	if field != nil {
		*dst = *field
	}
	return field != nil
}

// explain says what encoding/json found in the trace's terms, not in Go's.
func explain(err error) error {
	var mismatch *json.UnmarshalTypeError
	if !errors.As(err, &mismatch) {
		return fmt.Errorf("it is not valid JSON (%w); a trace has one whole object on each line", err)
	}
	want := "a whole number"
	switch mismatch.Type.Kind() {
	case reflect.Slice:
		want = "a list of group names"
	case reflect.String:
		want = "a name in quotes"
	case reflect.Bool:
		want = "true or false"
	case reflect.Uint64:
		want = "a lease's id, a whole number from 0"
	}
	return fmt.Errorf("%q has a JSON %.40s where it takes %s", mismatch.Field, mismatch.Value, want)
}

// checkText refuses what encoding/json would misread or explain badly.
func checkText(text []byte) error {
	switch {
	case text[0] != '{':
		return fmt.Errorf("%.20q does not start a JSON object; a trace has one object on each line", text)
	case !utf8.Valid(text):
		return errors.New("it is not valid UTF-8; save the trace as UTF-8")
	case bytes.Contains(text, []byte("}\r{")):
		return errors.New("its records end in a carriage return alone; end lines with LF or CRLF")
	}
	return nil
}
