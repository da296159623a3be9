// Package nofork keeps memory and descriptors from a child that forks and does not exec, as
// Python's workers do. Go does not run there, so a pthread_atfork handler does the work.
// A child of os/exec, vfork or posix_spawn runs no handler, and loses it all at its exec.
package nofork

// #include "nofork.h"
import "C"

import "syscall"

func init() { C.nofork_install() }

// Memory makes a range of addresses fault in a child, whatever is mapped there by then.
// The child keeps the addresses. With MADV_DONTFORK its next allocation could take
// them, and an old pointer would read that.
func Memory(at uintptr, size int64) { C.nofork_memory(C.uintptr_t(at), C.size_t(size)) }

// ForgetMemory undoes Memory. Call it before the range is unmapped.
func ForgetMemory(at uintptr) { C.nofork_forget_memory(C.uintptr_t(at)) }

// Descriptor closes a socket, a pipe or a memory file in a child. It needs no undoing:
// their inode numbers are not reused, so the child can tell if fd has since become another file.
func Descriptor(fd int) { C.nofork_descriptor(C.int(fd)) }

// Conn is Descriptor for a connection, a listener or a file. It ignores one that is closed.
func Conn(c syscall.Conn) {
	if raw, err := c.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { Descriptor(int(fd)) })
	}
}
