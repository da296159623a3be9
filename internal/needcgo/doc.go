// Package needcgo does not compile without cgo, and its one error says so.
// Each package that uses C imports it in such a build, which then reports none of their errors.
package needcgo
