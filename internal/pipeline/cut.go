package pipeline

import "github.com/tierstore/tierstore/internal/pack"

// A small source, such as an expert that a layer waits for, still keeps so many readers busy.
const spread, minRead = 8, 1 << 20

// cut divides raw bytes as parcels divide packed ones.
func cut(total, size int64) (pieces []pack.Parcel) {
	for off := int64(0); off < total; off += size {
		pieces = append(pieces, pack.Parcel{Off: off, Len: min(size, total-off)})
	}
	return pieces
}

// cutReads divides a stretch of src into reads. Those of a packed image meet
// where its checksums do: anywhere else, each takes three trips to the disk.
func cutReads(src Source, from, to, most int64) (reads []pack.Parcel) {
	if packed, ok := src.(Packed); ok {
		src = packed.Source
	}
	image, _ := src.(*pack.Image)
	size := min(max(src.Len()/spread, minRead), most)
	for from < to {
		end := min(from+size, to)
		if image != nil && end < to {
			end = image.Align(end)
		}
		reads, from = append(reads, pack.Parcel{Off: from, Len: end - from}), end
	}
	return reads
}
