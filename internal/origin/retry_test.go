package origin

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tierstore/tierstore/stats"
)

// failing is an origin whose every Get fails, and which notes when.
type failing struct {
	Origin
	err   error
	tries []time.Time
}

func (f *failing) Get(context.Context, Object, int64, int64) (io.ReadCloser, error) {
	f.tries = append(f.tries, time.Now())
	return nil, f.err
}

func TestRetriesBackOff(t *testing.T) {
	t.Setenv(TimeoutVariable, "")
	busy := errors.New("busy")
	for _, c := range []struct {
		err   error
		after time.Duration
		tries int
		words string
	}{
		{Transient{Err: busy}, 0, maxTries, "after 8 tries"},
		{Transient{busy, time.Minute}, time.Minute, maxTries, "after 8 tries"},
		{Transient{busy, time.Hour}, 0, 1, "a wait of 1h"},
		{ErrDenied, 0, 1, "denied"},
	} {
		synctest.Test(t, func(t *testing.T) {
			o := &failing{err: c.err}
			r, err := NewRetrier(o, stats.New(nil))
			if err == nil {
				err = r.Copy(t.Context(), io.Discard, Object{}, 0, 1)
			}
			if err == nil || !strings.Contains(err.Error(), c.words) || len(o.tries) != c.tries {
				t.Fatalf("got %v after %d tries, want %q after %d", err, len(o.tries), c.words, c.tries)
			}
			for i := range c.tries - 1 {
				least := 50 * time.Millisecond << i
				if wait := o.tries[i+1].Sub(o.tries[i]) - c.after; wait < least || wait > 2*least {
					t.Errorf("%v: wait %d is %v more than was asked for, want %v to twice that", c.err, i, wait, least)
				}
			}
		})
	}
}

func TestRetryAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		date := time.Now().Add(time.Minute).UTC().Format(http.TimeFormat)
		for value, want := range map[string]time.Duration{"7": 7 * time.Second, date: time.Minute, "": 0, "-1": 0, "soon": 0} {
			if got := RetryAfter(http.Header{"Retry-After": {value}}); got != want {
				t.Errorf("%q gives %v, want %v", value, got, want)
			}
		}
	})
}
