package size

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"regexp"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// maxText is far above any real size. Reading digits takes time that grows as their square.
const maxText = 1024

// Size is a number of bytes, or a share of a total that is not yet known. At
// most one field is set. A *Size is a command-line flag.
type Size struct {
	Bytes   int64
	Percent float64 // from 0 to 100
}

// Parse reads a size such as "20GiB", "20 gb", "1.5G", "50%" or "4096". A
// fraction of a byte is dropped.
func Parse(text string) (Size, error) {
	var s Size
	var err error
	if number, ok := strings.CutSuffix(strings.TrimSpace(text), "%"); ok {
		s.Percent, err = parsePercent(number)
	} else {
		s.Bytes, err = parseBytes(text)
	}
	if err != nil {
		return Size{}, fmt.Errorf("%.64q is not a size: %w; write it like 20GiB, 1.5G, 50%% or 4096", text, err)
	}
	return s, nil
}

// ParseRate reads a rate such as "50GB/s" or "2 GiB/s", in bytes a second. The
// "/s" may be left out.
func ParseRate(text string) (int64, error) {
	amount, per, found := strings.Cut(text, "/")
	n, err := parseBytes(amount)
	switch {
	case found && !strings.EqualFold(strings.TrimSpace(per), "s"):
		err = errors.New("it must be per second")
	case err == nil && inBits.MatchString(amount):
		err = errors.New("a small b after a capital means bits, and rates are in bytes")
	}
	if err != nil {
		return 0, fmt.Errorf("%.64q is not a rate: %w; write it like 50GB/s or 2GiB/s", text, err)
	}
	return n, nil
}

// Of returns the size in bytes, taking a percentage of total and rounding down.
func (s Size) Of(total int64) int64 {
	switch {
	case s.Percent >= 100:
		return total
	case s.Percent > 0:
		// The decimal that was typed, since the nearest float64 may lie under it.
		share, _ := new(big.Rat).SetString(decimal(s.Percent))
		return floor(share.Mul(share, big.NewRat(total, 100))).Int64()
	}
	return s.Bytes
}

// Budget returns the size in bytes. It asks for the total only to take a percentage
// of it, which comes to a byte at least, since a budget of zero means the default.
func (s Size) Budget(total func() (int64, error)) (int64, error) {
	if s.Percent == 0 {
		return s.Bytes, nil
	}
	whole, err := total()
	if err != nil {
		return 0, fmt.Errorf("finding what %s is a share of: %w; give the budget in bytes", s, err)
	}
	return max(s.Of(whole), 1), nil
}

// Set replaces s with the size in text.
func (s *Size) Set(text string) error {
	parsed, err := Parse(text)
	if err == nil {
		*s = parsed
	}
	return err
}

// String returns text that Parse reads back as exactly s.
func (s Size) String() string {
	if s.Percent != 0 {
		return decimal(s.Percent) + "%"
	}
	return exact(s.Bytes)
}

// Type names the flag's value in usage text.
func (*Size) Type() string { return "size" }

var (
	quantity = regexp.MustCompile(`(?s)^([0-9.,]*)\s*(.*)$`)
	// One comma could be a decimal one, as in "1,500G". Two cannot.
	grouped   = regexp.MustCompile(`^\d{1,3}(,\d{3}){2,}(\.\d*)?$`)
	separated = regexp.MustCompile(`^\d+([\pZ_'’]\d{3}|(\.\d{3}){2})`)
	exponent  = regexp.MustCompile(`^[\d.]+[eE][-+]?\d`)
	inBits    = regexp.MustCompile(`[KMGTPE]i?b\s*$`)
)

// split returns the number at the start of text, exactly, and what follows it.
func split(text string) (number *big.Rat, rest string, err error) {
	if len(text) > maxText {
		return nil, "", fmt.Errorf("it is longer than the limit of %d bytes", maxText)
	}
	text = strings.TrimSpace(text)
	parts := quantity.FindStringSubmatch(text)
	digits, rest := parts[1], parts[2]
	if grouped.MatchString(digits) {
		digits = strings.ReplaceAll(digits, ",", "")
	}
	switch {
	case text == "":
		return nil, "", errors.New("it has no number")
	case text[0] == '-':
		return nil, "", errors.New("it is negative")
	case separated.MatchString(text):
		return nil, "", errors.New("its digits are set apart in groups, so write them together")
	case exponent.MatchString(text):
		return nil, "", errors.New("it has an exponent, so use a unit or all the digits")
	case strings.ContainsAny(text[:1], `"'`):
		return nil, "", errors.New("it is in quotes, so leave them out")
	case strings.Contains(digits, ","):
		return nil, "", errors.New("a comma could mark decimals or thousands, so use a point or leave it out")
	}
	number, ok := new(big.Rat).SetString(digits)
	if !ok {
		return nil, "", errors.New("it does not start with a number")
	}
	return number, rest, nil
}

func parsePercent(text string) (float64, error) {
	number, rest, err := split(text)
	switch {
	case err != nil:
		return 0, err
	case rest != "":
		return 0, fmt.Errorf("%q stands between the number and the %%", rest)
	case number.Cmp(big.NewRat(100, 1)) > 0:
		return 0, errors.New("it is over 100%")
	}
	percent, _ := number.Float64()
	if percent == 0 && number.Sign() > 0 {
		return 0, errors.New("it is too small to tell from 0%")
	}
	return percent, nil
}

// parseBytes takes only the unit from humanize, which multiplies in floating
// point and so reads "4.1GB" as a byte short.
func parseBytes(text string) (int64, error) {
	number, unit, err := split(text)
	if err != nil {
		return 0, err
	}
	scale, err := humanize.ParseBytes("1 " + unit)
	if err != nil {
		return 0, fmt.Errorf("%q is not a unit of bytes", unit)
	}
	n := floor(number.Mul(number, new(big.Rat).SetUint64(scale)))
	switch {
	case unit == "" && !number.IsInt() && n.Sign() > 0:
		return 0, errors.New("it has a fraction but no unit")
	case !n.IsInt64():
		return 0, fmt.Errorf("it is too large (the most is %d bytes)", int64(math.MaxInt64))
	case n.Sign() == 0 && number.Sign() > 0:
		// Zero often means "the default", which is not what was asked for.
		return 0, errors.New("it is less than one byte")
	}
	return n.Int64(), nil
}

func floor(r *big.Rat) *big.Int { return new(big.Int).Div(r.Num(), r.Denom()) }

func decimal(f float64) string { return strconv.FormatFloat(f, 'f', -1, 64) }
