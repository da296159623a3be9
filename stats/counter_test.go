package stats

import (
	"bytes"
	"log/slog"
	"math"
	"strings"
	"sync"
	"testing"
	"time"
)

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %v, want %v", what, got, want)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestCounterSaturates(t *testing.T) {
	var log bytes.Buffer
	c := New(slog.New(slog.NewTextHandler(&log, nil)))
	for _, n := range []int64{math.MaxInt64, -5, math.MaxInt64, 1} {
		c.BytesUploaded.Add(n)
	}
	equal(t, "overflows on reaching the top", c.Snapshot().CounterOverflows, 0)
	c.BytesUploaded.Inc()
	c.BytesUploaded.Add(math.MaxInt64)
	for range 3 {
		c.Stall(RAM, math.MaxInt64)
	}
	s := c.Snapshot()
	equal(t, "BytesUploaded", s.BytesUploaded, math.MaxUint64)
	equal(t, "RAMStallTime", s.RAMStallTime, math.MaxInt64)
	equal(t, "CounterOverflows", s.CounterOverflows, 3)
	equal(t, "reports of bytes_uploaded", strings.Count(log.String(), "counter=bytes_uploaded"), 1)
	equal(t, "reports", strings.Count(log.String(), "\n"), 2)
}

func TestCountingAllocatesNothing(t *testing.T) {
	c := New(nil)
	m := c.Model("m")
	c.VRAM.SetBudget(1)
	equal(t, "allocations", testing.AllocsPerRun(100, func() {
		m.Hit(VRAM, 1)
		c.Stall(RAM, time.Millisecond)
		c.NVMeTime.Begin()
		c.NVMeTime.End()
		must(t, c.VRAM.Charge(1))
		must(t, c.VRAM.Credit(1))
	}), 0)
}

func TestLedger(t *testing.T) {
	l := &New(nil).VRAM
	l.SetBudget(100)
	must(t, l.Charge(60))
	equal(t, "error", l.Charge(41).Error(),
		"vram over budget: 41 bytes wanted, with 60 of 100 in use: release some, or raise the budget to 101 bytes")
	equal(t, "a huge charge is over budget", overBudget(l.Charge(math.MaxInt64)), true)
	for i, err := range []error{l.Charge(-1), l.Credit(-1), l.Credit(61)} {
		if err == nil || overBudget(err) {
			t.Errorf("misuse %d: got %v, want an error of its own", i, err)
		}
	}
	must(t, l.Charge(40))

	l.SetBudget(30)
	equal(t, "Free", l.Free(), -70)
	equal(t, "a charge while draining is over budget", overBudget(l.Charge(1)), true)
	must(t, l.Credit(71))
	must(t, l.Charge(1))
	equal(t, "Used", l.Used(), 30)
	equal(t, "Peak", l.peak.Load(), 100)
}

func TestConcurrentUse(t *testing.T) {
	const workers, rounds, budget = 8, 500, 10
	c := New(nil)
	c.RAM.SetBudget(budget)
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for i := range rounds {
				c.Model("m").Hit(RAM, 1)
				if c.RAM.Charge(4) != nil {
					continue
				}
				if i%100 == 0 {
					c.DropModel("m")
					equal(t, "within budget", c.Snapshot().RAMUsed <= budget, true)
				}
				equal(t, "Credit", c.RAM.Credit(4), nil)
			}
		})
	}
	wg.Wait()
	s := c.Snapshot()
	equal(t, "RAMHits", s.RAMHits, workers*rounds)
	equal(t, "RAMUsed", s.RAMUsed, 0)
	equal(t, "peak within budget", s.RAMPeak <= budget, true)
}

func TestTierText(t *testing.T) {
	for tier, name := range map[Tier]string{VRAM: "vram", RAM: "ram", NVMe: "nvme"} {
		text, err := tier.MarshalText()
		must(t, err)
		equal(t, "text", string(text), name)
		var back Tier
		must(t, back.UnmarshalText(text))
		equal(t, "tier", back, tier)
	}
	if _, err := Tier(3).MarshalText(); err == nil {
		t.Error("an unknown tier was marshalled")
	}
	if new(Tier).UnmarshalText([]byte("tape")) == nil {
		t.Error("an unknown name was read")
	}
	equal(t, "String", Tier(-1).String(), "Tier(-1)")
}

func BenchmarkHit(b *testing.B) {
	m := New(nil).Model("m")
	for b.Loop() {
		m.Hit(VRAM, 1)
	}
}

func overBudget(err error) bool { return err != nil && strings.Contains(err.Error(), "over budget") }
