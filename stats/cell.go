package stats

import (
	"log/slog"
	"time"
)

// cell is a field of a Snapshot, joined to the live value that fills it.
type cell interface {
	read()                 // fills the field
	subtract(earlier cell) // takes away the same field of an earlier snapshot
	add(other cell)        // adds the same field of another device's
	value() slog.Value     // the field, in the unit of the figure's name
	sample() sample        // the field, for Prometheus
	counter() *Counter     // what may saturate behind the field, or nil
}

// count is the cell of a Counter.
type count struct {
	live  *Counter
	field *uint64
}

func (c count) read()                 { *c.field = c.live.Load() }
func (c count) subtract(earlier cell) { *c.field = since(*c.field, *earlier.(count).field) }
func (c count) add(other cell)        { *c.field = total(*c.field, *other.(count).field) }
func (c count) value() slog.Value     { return slog.Uint64Value(*c.field) }
func (c count) sample() sample        { return rising(float64(*c.field)) }
func (c count) counter() *Counter     { return c.live }

// millionths is the cell of a Counter that Prometheus shows in wholes.
type millionths struct{ count }

func (m millionths) subtract(earlier cell) { m.count.subtract(earlier.(millionths).count) }
func (m millionths) add(other cell)        { m.count.add(other.(millionths).count) }
func (m millionths) sample() sample        { return rising(float64(*m.field) / million) }

// sum is the cell of a count that is added up elsewhere: from other fields, or by the device.
type sum struct{ field *uint64 }

func (sum) read()                   {}
func (s sum) subtract(earlier cell) { *s.field = since(*s.field, *earlier.(sum).field) }
func (s sum) add(other cell)        { *s.field = total(*s.field, *other.(sum).field) }
func (s sum) value() slog.Value     { return slog.Uint64Value(*s.field) }
func (s sum) sample() sample        { return rising(float64(*s.field)) }
func (sum) counter() *Counter       { return nil }

// timer is the cell of an accumulated time.
type timer struct {
	live interface {
		load() time.Duration
		nanoseconds() *Counter
	}
	field *time.Duration
}

func (t timer) read()                 { *t.field = t.live.load() }
func (t timer) subtract(earlier cell) { *t.field = since(*t.field, *earlier.(timer).field) }
func (t timer) add(other cell) {
	*t.field = duration(total(uint64(*t.field), uint64(*other.(timer).field)))
}
func (t timer) value() slog.Value { return slog.Int64Value(t.field.Nanoseconds()) }
func (t timer) sample() sample    { return rising(t.field.Seconds()) }
func (t timer) counter() *Counter { return t.live.nanoseconds() }

// level is the cell of a gauge, which a subtraction leaves as it is.
type level struct {
	load  func() int64
	field *int64
}

func (l level) read()             { *l.field = l.load() }
func (level) subtract(cell)       {}
func (l level) add(other cell)    { *l.field += *other.(level).field }
func (l level) value() slog.Value { return slog.Int64Value(*l.field) }
func (l level) sample() sample    { return varying(float64(*l.field)) }
func (level) counter() *Counter   { return nil }

// longest is the cell of a greatest time, which a subtraction leaves as it is.
type longest struct {
	live  *Gauge
	field *time.Duration
}

func (l longest) read()             { *l.field = time.Duration(l.live.Load()) }
func (longest) subtract(cell)       {}
func (l longest) add(other cell)    { *l.field = max(*l.field, *other.(longest).field) }
func (l longest) value() slog.Value { return slog.Int64Value(l.field.Nanoseconds()) }
func (l longest) sample() sample    { return varying(l.field.Seconds()) }
func (longest) counter() *Counter   { return nil }

// since returns now less earlier, or zero if that would be negative.
func since[T uint64 | time.Duration](now, earlier T) T { return now - min(now, earlier) }
