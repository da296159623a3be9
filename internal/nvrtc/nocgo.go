//go:build !cgo

package nvrtc

import _ "github.com/tierstore/tierstore/internal/needcgo" // for its error
