package stats

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"math"
	"strconv"
	"strings"
	"time"
)

// attrs returns every number in the snapshot, the derived ones last.
func (s Snapshot) attrs() []slog.Attr {
	var attrs []slog.Attr
	for _, f := range s.figures() {
		attrs = append(attrs, slog.Attr{Key: f.name, Value: f.value()})
	}
	return append(attrs, s.derived()...)
}

// LogValue returns every figure as a group, under its name in JSON.
func (s Snapshot) LogValue() slog.Value {
	words := []slog.Attr{
		slog.String("device", s.Device),
		slog.String("device_health", string(s.Health)),
		slog.String("device_health_cause", s.HealthCause),
	}
	return slog.GroupValue(append(words, s.attrs()...)...)
}

// String returns the device, its health if that is bad, and the figures that are not zero, on one line.
func (s Snapshot) String() string {
	var line strings.Builder
	line.WriteString("device=" + printable(s.Device))
	if s.Health == Degraded || s.Health == Lost {
		fmt.Fprintf(&line, " device_health=%s device_health_cause=%q", s.Health, s.HealthCause)
	}
	for _, a := range s.attrs() {
		text := a.Value.String()
		if text == "0" {
			continue
		}
		if a.Value.Kind() == slog.KindFloat64 {
			text = strconv.FormatFloat(a.Value.Float64(), 'f', 3, 64)
		}
		fmt.Fprintf(&line, " %s=%s", a.Key, text)
	}
	return line.String()
}

// fields is a Snapshot without its methods, for encoding/json to fill or walk.
type fields Snapshot

// MarshalJSON returns one flat object of the fields and the derived figures.
func (s Snapshot) MarshalJSON() ([]byte, error) {
	object, err := json.Marshal(fields(s))
	if err != nil {
		return nil, err
	}
	object = object[:len(object)-len("}")]
	for _, a := range s.derived() {
		object = fmt.Appendf(object, ",%q:%v", a.Key, a.Value)
	}
	return append(object, '}'), nil
}

// UnmarshalJSON reads what MarshalJSON wrote. The derived figures are ignored,
// since the methods compute them again.
func (s *Snapshot) UnmarshalJSON(data []byte) error {
	object := struct {
		*fields
		ElapsedSecs *float64 `json:"elapsed_secs"`
	}{fields: (*fields)(s)}
	if err := json.Unmarshal(data, &object); err != nil {
		return fmt.Errorf("not a stats snapshot: %w", err)
	}
	if object.ElapsedSecs == nil {
		return nil
	}
	ns := math.Round(*object.ElapsedSecs * float64(time.Second))
	if ns < 0 || ns >= math.MaxInt64 {
		return fmt.Errorf("not a stats snapshot: elapsed_secs is %g, outside 0 to 292 years", *object.ElapsedSecs)
	}
	s.Elapsed = time.Duration(ns)
	return nil
}

// printable returns name, or its Go quotation if it holds invalid UTF-8, control
// characters, quotes or backslashes. Different names never give the same result.
func printable(name string) string {
	if quoted := strconv.Quote(name); quoted[1:len(quoted)-1] != name {
		return quoted
	}
	return name
}
