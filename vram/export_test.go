package vram

// OpenGPU opens a device of a driver that the test has loaded.
var OpenGPU = openGPU

// ComputePTX is the kernel of [Device.Compute].
var ComputePTX = computePTX

// MemoryFile returns the descriptor behind a simulator's memory.
func MemoryFile(dev Device) int { return dev.(*sim).mem.fd }
