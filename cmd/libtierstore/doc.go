// Libtierstore is package tiered as a C library. Build it with -buildmode=c-shared.
//
// tierstore.h is the interface. api.c holds its entry points, each of which calls
// the Go function of the same name: tierstore_acquire calls goAcquire. Those
// translate handles, arguments and errors, and decide nothing.
package main

func main() {}
