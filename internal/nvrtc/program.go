package nvrtc

import (
	"crypto/sha256"
	"fmt"
	"strings"
)

// Program is a kernel's source, and how to compile it.
type Program struct {
	Name   string // of an extern "C" __global__ function in Source
	Source string

	FastMath     bool
	MaxRegisters int // for each thread; 0 leaves it to the compiler
	IncludePaths []string
	Flags        []string // further ones, as NVRTC spells them
}

func (p Program) flags() []string {
	var flags []string
	if p.FastMath {
		flags = append(flags, "--use_fast_math")
	}
	if p.MaxRegisters != 0 {
		flags = append(flags, fmt.Sprintf("--maxrregcount=%d", p.MaxRegisters))
	}
	for _, dir := range p.IncludePaths {
		flags = append(flags, "--include-path="+dir)
	}
	return append(flags, p.Flags...)
}

// Digest returns a SHA-256, in hex, of all that the compiler is given. It covers
// the include paths, but not the files in them.
func (p Program) Digest() string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q %q %q", p.Name, p.Source, p.flags())))
}

// CompileError is a program that NVRTC refused.
type CompileError struct {
	Name, Target string
	Cause        string // NVRTC's name for the failure
	Log          string // its diagnostics
}

func (e *CompileError) Error() string {
	return strings.TrimSpace(fmt.Sprintf("cannot compile %s for %s: %s\n%s", e.Name, e.Target, e.Cause, e.Log))
}
