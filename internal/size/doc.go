// Package size reads and writes byte counts as people type them.
//
// GB and G are 10^9 bytes; GiB and Gi are 2^30. Case is ignored, and a space may
// stand before the unit.
package size
