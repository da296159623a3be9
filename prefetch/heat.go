package prefetch

import (
	"math"
	"slices"
	"sort"
)

// bandsPerHalfLife makes a band a quarter of a pass wide, finer than any estimate of frequency.
const bandsPerHalfLife = 4 * halfLife

// heatQueue orders blocks by heat, to within a band. A heap would be exact, but
// among tens of thousands of experts each of its levels is a cache miss.
type heatQueue struct {
	bands []band // coldest first, none empty
}

type band struct {
	number int64
	blocks []*Block
}

func bandOf(b *Block) int64 { return int64(math.Floor(b.worth() * bandsPerHalfLife)) }

func (q *heatQueue) find(number int64) int {
	return sort.Search(len(q.bands), func(i int) bool { return q.bands[i].number >= number })
}

func (q *heatQueue) push(b *Block) {
	b.band = bandOf(b)
	i := q.find(b.band)
	if i == len(q.bands) || q.bands[i].number != b.band {
		q.bands = slices.Insert(q.bands, i, band{number: b.band})
	}
	b.inQueues[0] = int32(len(q.bands[i].blocks))
	q.bands[i].blocks = append(q.bands[i].blocks, b)
}

func (q *heatQueue) remove(b *Block) {
	i := q.find(b.band)
	blocks := q.bands[i].blocks
	end := len(blocks) - 1
	blocks[end].inQueues[0], blocks[b.inQueues[0]] = b.inQueues[0], blocks[end]
	if blocks[end], q.bands[i].blocks = nil, blocks[:end]; end == 0 {
		q.bands = slices.Delete(q.bands, i, i+1)
	}
}

func (q *heatQueue) first() *Block {
	if len(q.bands) == 0 {
		return nil
	}
	return q.bands[0].blocks[len(q.bands[0].blocks)-1]
}
