// Package doctor checks what a store needs of a machine: the driver, the link,
// memory and the disk. A shortfall is a finding with a remedy, and no error.
package doctor
