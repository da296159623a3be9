package server

import (
	"errors"
	"testing"

	"github.com/tierstore/tierstore/internal/errs"
)

func TestACallThatAnUnloadOvertookFindsTheModelClosed(t *testing.T) {
	b := &borrower{lastModel: 1}
	for id, want := range []error{errs.ErrArgument, errs.ErrClosed, errs.ErrArgument} {
		if _, _, err := b.model(uint64(id)); !errors.Is(err, want) {
			t.Errorf("model %d: got %v, want %v", id, err, want)
		}
	}
}
