//go:build !cgo

package malloc

import _ "github.com/tierstore/tierstore/internal/needcgo" // for its error
