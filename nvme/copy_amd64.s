#include "textflag.h"

// LINES copies two cache lines at an offset, and asks for the two that lie a step further on.
#define LINES(at) \
	PREFETCHT1 (at+16384)(SI); \
	PREFETCHT1 (at+16448)(SI); \
	VMOVDQU  (at)(SI), Y0; \
	VMOVDQU  (at+32)(SI), Y1; \
	VMOVDQU  (at+64)(SI), Y2; \
	VMOVDQU  (at+96)(SI), Y3; \
	VMOVNTDQ Y0, (at)(DI); \
	VMOVNTDQ Y1, (at+32)(DI); \
	VMOVNTDQ Y2, (at+64)(DI); \
	VMOVNTDQ Y3, (at+96)(DI)

// func streamBytes(dst, src *byte, n int)
//
// One core's speed is set by how many reads it has in flight, and the hardware
// prefetches within a page only. So four pages are copied abreast.
TEXT ·streamBytes(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

step:
	MOVQ $32, DX

lines:
	LINES(0)
	LINES(4096)
	LINES(8192)
	LINES(12288)
	ADDQ $128, SI
	ADDQ $128, DI
	DECQ DX
	JNZ  lines

	ADDQ $12288, SI
	ADDQ $12288, DI
	SUBQ $16384, CX
	JNZ  step
	SFENCE
	VZEROUPPER
	RET
