// Package nvrtc binds NVIDIA's run-time compiler, which it loads with dlopen:
// building needs no toolkit, and compiling needs no GPU.
//
// [Find] looks for the library in the places where a toolkit or pip puts it.
// A [Library] turns a [Program] into a CUBIN, or into PTX.
package nvrtc
