package size

import "slices"

// Typical returns the median of the sizes, leaving out those under a quarter of
// their mean, as a model's norms are. It sorts them, and returns zero for none.
func Typical(sizes []int64) int64 {
	if len(sizes) == 0 {
		return 0
	}
	var total int64
	for _, n := range sizes {
		total += n
	}
	slices.Sort(sizes)
	small, _ := slices.BinarySearch(sizes, total/int64(len(sizes))/4)
	return sizes[(small+len(sizes)-1)/2]
}
