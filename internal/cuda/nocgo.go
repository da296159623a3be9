//go:build !cgo

package cuda

import _ "github.com/tierstore/tierstore/internal/needcgo" // for its error
