// Package forecast says what a store would move, from a checkpoint's headers alone.
//
// It has no formula for that. It lays the model out as a store does, and drives
// the store's own policy and pool through passes that move nothing, until they
// are steady. Only the RAM tier's cache, which admits by chance, is estimated.
package forecast
