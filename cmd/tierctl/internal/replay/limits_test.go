package replay

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/growth"
)

func TestWakesImplyOnlySoManyGroups(t *testing.T) {
	const whole, listed = `{"wake": "m"}`, `{"wake": "m", "groups": ["m/a"]}`
	if _, err := load(strings.NewReader(script("a", whole, whole, listed)), 12); err != nil {
		t.Error(err)
	}
	_, err := load(strings.NewReader(script("a", whole, whole, whole)), 12)
	if err == nil || !strings.Contains(err.Error(), "line 10: the wakes") {
		t.Errorf("got %v", err)
	}
}

// BenchmarkGrowth measures Load, and Run with room for half of the groups.
func BenchmarkGrowth(b *testing.B) {
	type printer func(format string, args ...any)
	declare := func(line printer, pattern string, groups int) {
		for g := range groups {
			line(`{"group":"`+pattern+`","bytes":4096}`, g)
		}
	}
	for _, c := range []struct {
		title string
		n     int
		write func(line printer, n int)
	}{
		{"passes", 100, func(line printer, n int) {
			declare(line, "m/layers.%d", 80)
			for i := range 80 * n {
				line(`{"acquire":["m/layers.%d"]}`, i%80)
			}
		}},
		{"layers", 500, func(line printer, n int) {
			declare(line, "m/layers.%d", n)
			for i := range 5 * n {
				line(`{"acquire":["m/layers.%d"]}`, i%n)
			}
		}},
		{"experts", 2_000, func(line printer, n int) {
			declare(line, "m/experts.%d", n)
			for range 4 * n {
				line(`{"acquire":["m/experts.%d"]}`, rand.IntN(n))
			}
		}},
		{"models", 100, func(line printer, n int) {
			declare(line, "m%d/layers.0", n)
			for i := range 20 * n {
				line(`{"acquire":["m%d/layers.0"]}`, i%n)
			}
		}},
		{"consumers", 64, func(line printer, n int) {
			declare(line, "m/layers.%d", 80)
			for i := range 80 * n {
				line(`{"acquire":["m/layers.%d"],"consumer":%d}`, i/n, i%n)
			}
		}},
	} {
		b.Run(c.title, func(b *testing.B) {
			growth.Tenfold(b, c.n, func(n int) func() {
				var text strings.Builder
				c.write(func(format string, args ...any) { fmt.Fprintf(&text, format+"\n", args...) }, n)
				return func() {
					t, err := Load(strings.NewReader(text.String()))
					if err == nil {
						_, err = t.Run(b.Context(), t.Bytes/2)
					}
					if err != nil {
						b.Fatal(err)
					}
				}
			})
		})
	}
}
