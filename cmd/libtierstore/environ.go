package main

// extern char **environ;
import "C"

import (
	"os"
	"strings"
	"unsafe"
)

// Go takes its environment from where that lay when the process began. The host may have changed it since,
// or moved it and written a process title there, as inference servers' workers do.
func init() {
	current := map[string]string{}
	for at := C.environ; at != nil && *at != nil; at = (**C.char)(unsafe.Add(unsafe.Pointer(at), unsafe.Sizeof(*at))) {
		name, value, _ := strings.Cut(C.GoString(*at), "=")
		if _, seen := current[name]; !seen {
			current[name] = value
		}
	}
	// These fail only for a name that no lookup could use.
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if _, kept := current[name]; !kept {
			_ = os.Unsetenv(name)
		}
	}
	for name, value := range current {
		if was, set := os.LookupEnv(name); !set || was != value {
			_ = os.Setenv(name, value)
		}
	}
}
