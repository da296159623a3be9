package tiered

import (
	"errors"
	"testing"
)

func TestACallThatAnUnloadOvertookFindsTheModelClosed(t *testing.T) {
	b := &borrower{lastModel: 1}
	for id, want := range []error{ErrArgument, ErrClosed, ErrArgument} {
		if _, err := b.model(uint64(id)); !errors.Is(err, want) {
			t.Errorf("model %d: got %v, want %v", id, err, want)
		}
	}
}
