package catalog

import (
	"fmt"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/errs"
)

// Outline is where tensors will lie in the entry of a key.
type Outline struct {
	Tensors []checkpoint.Tensor

	key    string
	header []byte
	size   int64
	byName map[string]*checkpoint.Tensor
}

// NewOutline takes over tensors that have a name, a dtype and a shape, and fills in the rest.
func NewOutline(key string, tensors []checkpoint.Tensor) (_ *Outline, err error) {
	if err := checkKey(key); err != nil {
		return nil, err
	}
	o := &Outline{key: key, Tensors: tensors, byName: make(map[string]*checkpoint.Tensor, len(tensors))}
	for i := range tensors {
		o.byName[tensors[i].Name] = &tensors[i]
	}
	if o.header, o.size, err = checkpoint.Compose(tensors); err != nil {
		return nil, fmt.Errorf("%w: publishing %s: %w", errs.ErrArgument, errs.Quote(key), err)
	}
	return o, nil
}

// CheckSize returns an error unless tensor i takes so many bytes.
func (o *Outline) CheckSize(i int, given int64) error {
	if t := &o.Tensors[i]; t.Bytes != given {
		return fmt.Errorf("%w: %s is %s%v, which takes %d bytes, but %d were given", errs.ErrArgument, errs.Quote(t.Name), t.DType, t.Shape, t.Bytes, given)
	}
	return nil
}
