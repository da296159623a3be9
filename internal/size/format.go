package size

import (
	"math"
	"math/big"
	"math/bits"
	"strconv"
	"strings"
)

// units[i] is 1024^i bytes.
var units = [...]string{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"}

// unitOf returns the index of the largest unit that n reaches.
func unitOf(n uint64) int { return max(bits.Len64(n)-1, 0) / 10 }

// Format returns n for people to read, to one decimal: "512 B", "1.5 GiB", "20 GiB".
func Format(n int64) string {
	sign, magnitude := "", uint64(n)
	if n < 0 {
		sign, magnitude = "-", -magnitude
	}
	unit := unitOf(magnitude)
	value := math.Round(math.Ldexp(float64(magnitude), -10*unit)*10) / 10
	if value == 1024 {
		unit, value = unit+1, 1
	}
	return sign + decimal(value) + " " + units[unit]
}

// FormatUp returns one short word, such as "1.51GiB", that Parse reads as at
// least n bytes and at most 1% more. It is for remedies: "use --vram 1.51GiB".
func FormatUp(n int64) string {
	n = max(n, 0)
	unit := unitOf(uint64(n))
	if n > math.MaxInt64/101*100 { // rounding up could pass what Parse accepts
		return exact(n)
	}
	// Hundredths of the unit, rounded up: the floor of the negation, negated.
	value := big.NewRat(n, 1<<(10*unit))
	hundredths := -floor(value.Mul(value, big.NewRat(-100, 1))).Int64()
	if hundredths == 1024*100 {
		unit, hundredths = unit+1, 100
	}
	return decimal(float64(hundredths)/100) + units[unit]
}

// exact returns n in the largest unit that divides it, or in plain bytes.
func exact(n int64) string {
	unit := min(bits.TrailingZeros64(uint64(n))/10, unitOf(uint64(n)))
	return strconv.FormatInt(n>>(10*unit), 10) + strings.TrimPrefix(units[unit], "B")
}
