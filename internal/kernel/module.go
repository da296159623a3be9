package kernel

import (
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/internal/cuda"
)

// device is what kernels need of a [cuda.Context].
type device interface {
	LoadModule(image []byte) (uintptr, error)
	UnloadModule(module uintptr) error
	Function(module uintptr, name string) (uintptr, error)
	Occupancy(function uintptr, threads uint32) (float64, error)
	Launch(stream, function uintptr, blocks, threads uint32, args ...uint64) error
}

// module is code that a device has loaded, and the kernel in it.
type module struct {
	code         []byte
	id, function uintptr
}

func load(d device, name string, code []byte) (m module, err error) {
	if m.id, err = d.LoadModule(code); err != nil {
		return module{}, fmt.Errorf("cannot load the kernel %s: %w", name, err)
	}
	if m.function, err = d.Function(m.id, name); err != nil {
		return module{}, errors.Join(fmt.Errorf(`no kernel is named %s; declare it extern "C": %w`, name, err), d.UnloadModule(m.id))
	}
	m.code = code
	return m, nil
}

// rejected reports whether an error of load may be the fault of the code.
func rejected(err error) bool {
	failure, ok := errors.AsType[*cuda.Error](err)
	return err != nil && (!ok || failure.Code != cuda.OutOfMemory)
}
