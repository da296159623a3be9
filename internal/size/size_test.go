package size

import (
	"errors"
	"math"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestParse(t *testing.T) {
	for text, want := range map[string]Size{
		"20GiB": {Bytes: 20 << 30}, "20 gb": {Bytes: 20e9}, "1.5G": {Bytes: 15e8}, "4.1GB": {Bytes: 41e8},
		" 4096\n": {Bytes: 4096}, "010": {Bytes: 10}, ".5Ki": {Bytes: 512}, "0": {}, "0%": {},
		"1,000,000": {Bytes: 1e6}, "9223372036854775807": {Bytes: math.MaxInt64},
		"20\u00a0GiB\r": {Bytes: 20 << 30}, "50\u00a0%": {Percent: 50},
		"50%": {Percent: 50}, "12.5 %": {Percent: 12.5}, "100%": {Percent: 100},
	} {
		var got Size
		if err := got.Set(text); err != nil || got != want {
			t.Errorf("Set(%q) gave %#v, %v; want %#v", text, got, err, want)
		}
		if back, err := Parse(want.String()); err != nil || back != want {
			t.Errorf("Parse(%q) = %#v, %v; want %#v", want, back, err, want)
		}
	}
}

func TestParseRefuses(t *testing.T) {
	for cause, texts := range map[string][]string{
		"no number":          {"", " ", "%"},
		"negative":           {"-1", "-5%", " -2GiB"},
		"too large":          {"8EiB", "9223372036854775808", "99999999999999999999999G"},
		"over 100%":          {"100.01%"},
		"start with a":       {"NaN", "NaN%", "Inf", "GiB", "1.2.3G", ".", "\xff"},
		"comma":              {"1,5G", "1,500G", "1,5%", "1,00,000"},
		"not a unit":         {"5 parsecs", "0x10", "1 5G", "1\nx\ny"},
		"in groups":          {"1 000 000", "1_000_000", "1.000.000", "1'000", "1\u202f024 MiB"},
		"exponent":           {"1e9", "2.1E+10"},
		"in quotes":          {`"20GiB"`, "'50%'"},
		"longer than":        {strings.Repeat("9", 1<<20), strings.Repeat("9", maxText+1) + "%"},
		"between":            {"5G%", "5%%"},
		"less than one byte": {"0.5"},
		"no unit":            {"1.5"},
		"too small":          {"0." + strings.Repeat("0", 400) + "1%"},
	} {
		for _, text := range texts {
			s := Size{Bytes: 7}
			err := s.Set(text)
			if err == nil || !strings.Contains(err.Error(), cause) || !strings.Contains(err.Error(), "20GiB") || s.Bytes != 7 {
				t.Errorf("Set(%q) gave %v, %v; want no change, %q and an example", text, s, err, cause)
			}
		}
	}
}

func TestParseRate(t *testing.T) {
	for text, want := range map[string]int64{"50GB/s": 50e9, "2 GiB/s": 2 << 30, "3 gb / S": 3e9, "1.5G": 15e8, "0": 0} {
		if got, err := ParseRate(text); err != nil || got != want {
			t.Errorf("ParseRate(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for text, cause := range map[string]string{"5GB/min": "per second", "10Gb/s": "bits", "50%/s": "not a unit", "-1/s": "negative"} {
		if _, err := ParseRate(text); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("ParseRate(%q): got %v, want %q", text, err, cause)
		}
	}
}

func TestOf(t *testing.T) {
	for _, tc := range []struct {
		size        Size
		total, want int64
	}{
		{Size{Bytes: 7}, 5, 7},
		{Size{Percent: 50}, 101, 50},
		{Size{Percent: 0.3}, 1000, 3},
		{Size{Percent: 50}, math.MaxInt64, math.MaxInt64 / 2},
		{Size{Percent: 100}, math.MaxInt64, math.MaxInt64},
		{Size{Percent: math.NaN()}, 100, 0},
	} {
		if got := tc.size.Of(tc.total); got != tc.want {
			t.Errorf("%v of %d = %d, want %d", tc.size, tc.total, got, tc.want)
		}
	}
}

func TestBudget(t *testing.T) {
	unknown := errors.New("unknown")
	for _, tc := range []struct {
		size              Size
		want              int64
		totalErr, wantErr error
	}{
		{Size{Bytes: 7}, 7, unknown, nil},
		{Size{Percent: 50}, 5, nil, nil},
		{Size{Percent: 1}, 1, nil, nil},
		{Size{Percent: 50}, 0, unknown, unknown},
	} {
		got, err := tc.size.Budget(func() (int64, error) { return 10, tc.totalErr })
		if got != tc.want || !errors.Is(err, tc.wantErr) {
			t.Errorf("%v of 10 = %d, %v; want %d, %v", tc.size, got, err, tc.want, tc.wantErr)
		}
	}
}

func TestFormat(t *testing.T) {
	for n, want := range map[int64][2]string{
		0:             {"0 B", "0B"},
		1023:          {"1023 B", "1023B"},
		3 << 29:       {"1.5 GiB", "1.5GiB"},
		3<<29 + 1:     {"1.5 GiB", "1.51GiB"},
		1<<30 - 1:     {"1 GiB", "1GiB"},
		-2048:         {"-2 KiB", "0B"},
		math.MaxInt64: {"8 EiB", "9223372036854775807"},
		math.MinInt64: {"-8 EiB", "0B"},
	} {
		if got := [2]string{Format(n), FormatUp(n)}; got != want {
			t.Errorf("Format and FormatUp of %d = %q, want %q", n, got, want)
		}
	}
}

func TestTextReadsBack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.Int64Min(0).Draw(t, "n")
		if got, err := Parse(FormatUp(n)); err != nil || got.Bytes < n || got.Bytes-n > n/100 {
			t.Fatalf("FormatUp gave %q, which reads as %d, %v", FormatUp(n), got.Bytes, err)
		}
		if got, err := Parse(Size{Bytes: n}.String()); err != nil || got.Bytes != n {
			t.Fatalf("String reads back as %d, %v", got.Bytes, err)
		}
	})
}
