package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/replay"
	"github.com/tierstore/tierstore/internal/output"
	"github.com/tierstore/tierstore/internal/size"
)

// curveSteps is how many equal steps a curve takes through its range.
const curveSteps = 16

var picture = output.Kind{Name: "an SVG picture", Starts: func(src io.Reader) bool {
	const tag = "<svg"
	head, _ := bufio.NewReader(src).Peek(len(tag))
	return string(head) == tag
}}

// budgetRange is the value of --svg-range. A zero end stands for its default.
type budgetRange struct{ from, to size.Size }

func parseBudgetRange(text string) (r budgetRange, err error) {
	from, to, found := strings.Cut(text, "..")
	if !found || strings.HasPrefix(to, ".") {
		return r, errors.New("write two sizes with two dots between them, such as 8GiB..24GiB or 10%..50%")
	}
	if r.from, err = size.Parse(from); err == nil {
		r.to, err = parseTraceBudget(to)
	}
	return r, err
}

// budgets returns the points of the curve, none of them below the least that works.
func (r budgetRange) budgets(con *console, t *replay.Trace) ([]int64, error) {
	from, to, least := r.from.Of(t.Bytes), t.Bytes, t.LeastBudget()
	if r.to != (size.Size{}) {
		if to = r.to.Of(t.Bytes); from >= to {
			return nil, usagef("--svg-range runs from %s to %s; put the smaller budget first", size.Format(from), size.Format(to))
		}
	} else if to == least {
		to *= 2 // all is held at once, and one point would draw no line
	}
	if err := t.Fits(to); err != nil {
		return nil, fmt.Errorf("no budget in --svg-range works: %w", err)
	}
	if from > 0 && from < least {
		con.warn(fmt.Sprintf("the curve starts at %s, the least budget for this trace", size.Format(least)))
	}
	from = max(from, least)
	step, rest := (to-from)/curveSteps, (to-from)%curveSteps
	var budgets []int64
	for i := range int64(curveSteps + 1) {
		budgets = append(budgets, from+step*i+rest*i/curveSteps)
	}
	return slices.Compact(budgets), nil
}

// draw adds the curve to the report, and writes its picture.
func (f *simulateFlags) draw(ctx context.Context, con *console, t *replay.Trace, r *simulateReport) error {
	budgets, err := f.curve.budgets(con, t)
	if err != nil {
		return err
	}
	if r.Curve, err = t.Run(ctx, budgets...); err != nil {
		return err
	}
	chart := replay.Chart{Title: fmt.Sprintf("Uploads against VRAM: %.40s", filepath.Base(r.name)), Note: r.BeladyNote, Points: r.Curve}
	if r.Point != nil {
		chart.Mark = r.Budget
	}
	if err := picture.WriteFile(f.svg, chart.SVG()); err != nil {
		return fmt.Errorf("cannot write the picture: %w", err)
	}
	r.SVG = f.svg
	return nil
}
