// Package sysinfo asks Linux how much memory this process may use, and how much
// it does. All figures are in bytes.
package sysinfo
