// Package trace writes and reads access traces: JSON Lines that say which groups
// a store's consumers acquired, in what order. docs/reference/formats.md has the format.
//
// A [Writer] never makes its caller wait for the disk. A [Reader] holds one line
// at a time and checks each record alone; whether the records agree with each
// other is for whoever replays them.
package trace
