package codec

import (
	"errors"
	"fmt"
)

const (
	// PieceSize is the size of a row of a parcel's table.
	PieceSize = 16

	dtypeShift = 14      // in a row's skip
	plainBit   = 1 << 15 // of a row's len
)

// Piece is one step of decoding a parcel: it writes the raw bytes [Skip, Skip+Len) of its data at Dst.
type Piece struct {
	Dst       uint64
	Src       uint32 // where the data lies, from the parcel's start
	Skip, Len uint16 // Skip is under FrameSize, and Len at most that
	DType     DType  // of a frame
	Plain     bool   // the data is the raw bytes themselves, at any alignment, and not a frame
}

// TableSize returns the size of the table of a parcel with so many pieces.
func TableSize(pieces int) int { return (pieces + 1) * PieceSize }

// AppendTable appends the table of a parcel of size bytes, the table included.
// Its last row is no piece: it gives that size, which the kernel has no other way to know.
func AppendTable(dst []byte, pieces []Piece, size uint32) []byte {
	for _, p := range pieces {
		dst = p.appendRow(dst)
	}
	return Piece{Src: size}.appendRow(dst)
}

func (p Piece) appendRow(dst []byte) []byte {
	if p.Plain {
		p.Len |= plainBit
	}
	p.Skip |= uint16(p.DType) << dtypeShift
	return le.AppendUint16(le.AppendUint16(le.AppendUint32(le.AppendUint64(dst, p.Dst), p.Src), p.Skip), p.Len)
}

func pieceAt(table []byte, i int) Piece {
	row := table[i*PieceSize:]
	skip, n := le.Uint16(row[12:]), le.Uint16(row[14:])
	return Piece{le.Uint64(row), le.Uint32(row[8:]), skip % FrameSize, n &^ plainBit, DType(skip >> dtypeShift), n&plainBit != 0}
}

// DecodeParcel does on the host what the kernel does. dst returns the n bytes
// at off for a piece to fill, or nil if there are none. After an error, some pieces may have been written.
func DecodeParcel(parcel []byte, pieces int, dst func(off uint64, n int) []byte) error {
	if pieces < 0 || pieces >= len(parcel)/PieceSize {
		return fmt.Errorf("a parcel of %d bytes cannot hold %d pieces", len(parcel), pieces)
	}
	size := pieceAt(parcel, pieces).Src
	if int64(size) > int64(len(parcel)) {
		return fmt.Errorf("a parcel of %d bytes was cut to %d", size, len(parcel))
	}
	for i := range pieces {
		p := pieceAt(parcel, i)
		if err := p.decode(dst(p.Dst, int(p.Len)), parcel[:size]); err != nil {
			return fmt.Errorf("piece %d of a parcel is invalid: %w", i, err)
		}
	}
	return nil
}

func (p Piece) decode(dst, parcel []byte) error {
	if len(dst) < int(p.Len) {
		return fmt.Errorf("its %d bytes at %d lie outside the destination", p.Len, p.Dst)
	}
	dst, data := dst[:p.Len], parcel[min(int64(p.Src), int64(len(parcel))):]
	switch {
	case p.Plain && int(p.Skip)+len(dst) > len(data):
		return errCutShort
	case p.Plain:
		copy(dst, data[p.Skip:])
		return nil
	case p.Src%Alignment != 0:
		return errors.New("its frame is not aligned")
	}
	return decodeFrame(dst, data, p.DType, int(p.Skip))
}

// RawBytes returns how many bytes a parcel's pieces write.
func RawBytes(parcel []byte, pieces int) (n int64) {
	for i := range pieces {
		n += int64(pieceAt(parcel, i).Len)
	}
	return n
}
