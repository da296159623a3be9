//go:build !cgo

package nofork

import _ "github.com/tierstore/tierstore/internal/needcgo" // for its error
