// Package replay runs an access trace through the store's own policy, an expert
// table's, LRU, LFU and Belady's rule, and counts what each uploads.
//
// [Load] reads a trace once, checks that its records agree with each other, and
// keeps them as integers: Belady needs the future, and a curve needs many runs.
// The other policies are handed one event at a time, and never see a later one.
//
// A group is one block, uploads take no time, and nothing is charged for staging
// or rounding.
package replay
