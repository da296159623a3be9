package remote

import (
	"math/bits"

	"github.com/tierstore/tierstore/nvme"
)

// A file's pieces double in size from its start up to pieceSize, so that a
// header costs at most about twice its length.
const (
	pieceSize  = 8 << 20
	doublings  = 6
	firstPiece = pieceSize >> doublings
)

// pieceAt returns the piece that holds the byte at off.
func pieceAt(off int64) int {
	if off < pieceSize {
		return bits.Len64(uint64(off / firstPiece))
	}
	return doublings + int(off/pieceSize)
}

func pieceStart(piece int) int64 {
	switch {
	case piece == 0:
		return 0
	case piece <= doublings:
		return firstPiece << (piece - 1)
	}
	return int64(piece-doublings) * pieceSize
}

// cut sorts valid spans by piece, with offsets that count from the piece's start.
func cut(spans []nvme.Span) map[int][]nvme.Span {
	byPiece := make(map[int][]nvme.Span)
	for _, s := range spans {
		for len(s.Dst) > 0 {
			piece := pieceAt(s.Off)
			start, room := pieceStart(piece), pieceStart(piece+1)-s.Off
			front, left := nvme.Span{Off: s.Off - start}, int64(len(s.Dst))
			switch {
			case s.Run == 0 || s.Run == left || s.Run == s.Stride:
				n := min(left, room)
				front.Dst, s = s.Dst[:n], nvme.Span{Dst: s.Dst[n:], Off: s.Off + n}
			case s.Run <= room:
				runs := min(left/s.Run, 1+(room-s.Run)/s.Stride)
				front.Dst, front.Run, front.Stride = s.Dst[:runs*s.Run], s.Run, s.Stride
				s.Dst, s.Off = s.Dst[runs*s.Run:], s.Off+runs*s.Stride
			default: // a run that crosses the piece's end
				for piece, parts := range cut([]nvme.Span{{Dst: s.Dst[:s.Run], Off: s.Off}}) {
					byPiece[piece] = append(byPiece[piece], parts...)
				}
				s.Dst, s.Off = s.Dst[s.Run:], s.Off+s.Stride
				continue
			}
			byPiece[piece] = append(byPiece[piece], front)
		}
	}
	return byPiece
}

// runs calls visit with each contiguous part of spans that came from cut.
func runs(spans []nvme.Span, visit func(dst []byte, off int64)) {
	for _, s := range spans {
		if s.Run == 0 {
			visit(s.Dst, s.Off)
			continue
		}
		for ; len(s.Dst) > 0; s.Dst, s.Off = s.Dst[s.Run:], s.Off+s.Stride {
			visit(s.Dst[:s.Run], s.Off)
		}
	}
}
