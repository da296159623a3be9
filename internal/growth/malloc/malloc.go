// Package malloc lets a test tell a leak in C from memory that was freed and is still resident.
package malloc

/*
#include <malloc.h>

#ifndef __GLIBC__
#define mallopt(option, value)
#define malloc_trim(padding)
#endif

static void one_arena(void) { mallopt(M_ARENA_MAX, 1); }
static void trim(void) { malloc_trim(0); }
*/
import "C"

// ShareArenas keeps new threads from getting an arena each, in which what the driver frees would stay.
func ShareArenas() { C.one_arena() }

// Trim gives freed memory back to the operating system.
func Trim() { C.trim() }
