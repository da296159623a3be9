// Package probe measures what a machine's link and disk can do, by the plainest means and without the store.
package probe
