package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"

	_ "github.com/tierstore/tierstore/s3" // for s3:// paths
)

//export goPull
func goPull(h handle, wait *C.tierstore_wait) C.tierstore_status {
	return with(h, func(m *model) error {
		return run(wait, func(ctx context.Context) error { return m.Pull(ctx, nil) })
	})
}

//export goSaveFiles
func goSaveFiles(h handle, folder *C.const_char, first *C.const_string, count C.size_t, wait *C.tierstore_wait) C.tierstore_status {
	return with(h, func(m *model) error {
		patterns, err := texts("patterns", first, count)
		if err := cmp.Or(required("folder", folder), err); err != nil {
			return err
		}
		return run(wait, func(ctx context.Context) error { return m.SaveFiles(ctx, C.GoString(folder), patterns...) })
	})
}
