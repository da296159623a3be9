package cuda

import (
	"errors"
	"testing"
)

func TestAnAbsentDriverIsNotBroken(t *testing.T) {
	if _, err := Load("libabsent.so.1"); !errors.Is(err, ErrNoDriver) || errors.Is(err, ErrBroken) {
		t.Errorf("got %v", err)
	}
	lacksAnother := "libother.so: cannot open shared object file: No such file or directory"
	if err := loadFailure(Library, lacksAnother); !errors.Is(err, ErrBroken) {
		t.Errorf("got %v", err)
	}
}
