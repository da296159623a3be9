// Package prefetch decides what to fetch next and what to evict. It does no
// I/O, takes no lock and reads no clock: time is the count of acquires. The
// live store, the trace simulator and the planner all drive the same code.
//
// A [Group] is acquired as one; a [Block] is placed and evicted as one. Each
// consumer has a [Cursor], which learns its order and fetches ahead of it.
//
// The block to evict is the one whose next use is furthest off, judged so:
//
//   - A group that comes when its cursor predicts it is cyclic, and is as far
//     off as its period. A whole cycle ties, and a fixed rank breaks the tie.
//     So the same part of a model stays resident pass after pass, where LRU
//     would miss every time, and the ranks spread the rest evenly over the groups.
//   - A cyclic group that is overdue is as far off as it is old. That hands
//     the memory of an idle model to the next one.
//   - Any other group, such as an expert, is as far off as its decayed
//     frequency implies, and is fetched ahead only on a hint.
//
// The same order, cut at the budgets, gives each cyclic block a [Home].
//
// Where the order is fixed, [PlanSchedule] decides everything at once instead.
package prefetch
