// Decodes a parcel, one block of threads a piece. docs/packing.md gives the formats.
//
// Whatever a frame holds, a block reads only the parcel and writes only its piece's
// destination. Every branch around a barrier depends on the piece and the header alone.
//
// A thread takes an octet at a time: eight codes, which make 16 raw bytes, so a warp's stores are contiguous.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 256, WARP = 32;
constexpr u32 MAX_ELEMENTS = 8192, HEADER = 16, COUNT_BITS = 14, LEVELS = 3;
constexpr u32 CODES = 16; // in a word
constexpr u32 OCTET = 8, MAX_OCTETS = MAX_ELEMENTS / OCTET;
constexpr u32 MAX_WORDS = LEVELS * MAX_ELEMENTS / CODES;
constexpr u32 PLAIN = 0x8000;

// So many blocks fill a multiprocessor. Holding the registers to that hides more of each frame's latency.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr u32 BLOCKS = 8;
#else
constexpr u32 BLOCKS = 4;
#endif

// The exponents of a level, with room for a wide read at the last one.
struct Plane {
    uint2 octets[MAX_OCTETS + 2];
};

struct Level {
    const u32 *codes;
    const u16 *before; // for each word, how many codes before it pass on, from level 0's first
    u32 named;         // three exponents, a byte each
};

__device__ __forceinline__ u32 words_for(u32 elements) { return (elements + CODES - 1) / CODES; }

__device__ __forceinline__ bool aligned(const void *p, u32 unit) { return (u64)p % unit == 0; }

__device__ __forceinline__ u32 passed_on(u32 codes) { return __popc(codes & codes >> 1 & 0x55555555); }

// Fills before for the words of all levels, in one scan.
__device__ __forceinline__ void count_passes(const u32 *codes, u32 words, u16 *before) {
    __shared__ u32 warp_sums[THREADS / WARP];
    constexpr u32 MOST = MAX_WORDS / THREADS;
    const u32 each = (words + THREADS - 1) / THREADS, first = threadIdx.x * each;
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    u32 counts[MOST], own = 0;
#pragma unroll
    for (u32 i = 0; i < MOST; i++) own += counts[i] = i < each && first + i < words ? passed_on(codes[first + i]) : 0;

    u32 sum = own;
#pragma unroll
    for (u32 step = 1; step < WARP; step *= 2) {
        const u32 below = __shfl_up_sync(~0u, sum, step);
        if (lane >= step) sum += below;
    }
    if (lane == WARP - 1) warp_sums[warp] = sum;
    __syncthreads();
    sum -= own;
#pragma unroll
    for (u32 w = 0; w + 1 < THREADS / WARP; w++) sum += w < warp ? warp_sums[w] : 0;
#pragma unroll
    for (u32 i = 0; i < MOST; i++) {
        if (i < each) before[first + i] = (u16)sum;
        sum += counts[i];
    }
    __syncthreads();
}

// Returns the exponents of an octet. A permute picks each from the three that the level
// names or, for code 3 plus the passes so far, from the next ones of the deeper level.
__device__ __forceinline__ uint2 expand(const Level level, u32 octet, const Plane &deeper) {
    const u32 word = level.codes[octet / 2], half = octet % 2;
    const u32 next = (level.before[octet / 2] - level.before[0] + (half ? passed_on(word << 16) : 0)) % MAX_ELEMENTS;
    const u32 *from = (const u32 *)deeper.octets + next / 4;
    const u32 near = __funnelshift_r(from[0], from[1], 8 * next), far = __funnelshift_r(from[1], from[2], 8 * next);

    u32 nibbles = __byte_perm(word, 0, half ? 0x4342 : 0x4140);
    nibbles = (nibbles | nibbles << 4) & 0x0f0f0f0f;
    nibbles = (nibbles | nibbles << 2) & 0x33333333;
    const u32 passes = nibbles & nibbles >> 1 & 0x11111111, mask = passes * 7;
    const u32 low = passes * 0x1111, high = (passes >> 16) * 0x1111; // each nibble counts the passes up to it
    return make_uint2(__byte_perm(level.named, near, nibbles + (low & mask)),
                      __byte_perm(level.named, __funnelshift_rc(near, far, low >> 9 & 0x38), (nibbles >> 16) + (high & mask >> 16)));
}

// Makes eight bytes, four elements, of their fractions and exponents.
__device__ __forceinline__ uint2 merge(u32 fractions, u32 exponents) {
    const u32 low = (fractions & 0x7f7f7f7f) | (exponents << 7 & 0x80808080);
    const u32 high = (fractions & 0x80808080) | (exponents >> 1 & 0x7f7f7f7f);
    return make_uint2(__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362));
}

__device__ __forceinline__ uint4 join(uint2 fractions, uint2 exponents) {
    const uint2 a = merge(fractions.x, exponents.x), b = merge(fractions.y, exponents.y);
    return make_uint4(a.x, a.y, b.x, b.y);
}

// Writes at dst + at those of 16 bytes that fall inside [dst, dst + len).
__device__ __forceinline__ void store(u8 *dst, int len, int at, const uint4 bytes) {
    const u32 raw[] = {bytes.x, bytes.y, bytes.z, bytes.w};
    const bool whole = at >= 0 && at + 16 <= len;
    if (whole && aligned(dst + at, 16)) {
        *(uint4 *)(dst + at) = bytes;
    } else if (whole && aligned(dst + at, 2)) {
#pragma unroll
        for (int i = 0; i < 8; i++) ((u16 *)(dst + at))[i] = (u16)(raw[i / 2] >> 16 * (i % 2));
    } else if (at > -16 && at < len) {
#pragma unroll
        for (int i = 0; i < 16; i++) {
            if (at + i >= 0 && at + i < len) dst[at + i] = (u8)(raw[i / 4] >> 8 * (i % 4));
        }
    }
}

// Writes nothing if the header is impossible, or claims more than room bytes.
__device__ __forceinline__ void decode_frame(u8 *__restrict__ dst, const u8 *__restrict__ frame, u32 room, u32 skip, u32 len) {
    __shared__ Plane even, odd;
    __shared__ u16 before[MAX_WORDS];
    if (room < HEADER || !aligned(frame, 16)) return;

    // The fractions are most of the frame, and lie where they do whatever the header says. So they are on their way meanwhile.
    const uint2 *fractions = (const uint2 *)(frame + HEADER);
    uint2 own[MAX_OCTETS / THREADS];
#pragma unroll
    for (u32 i = 0; i < MAX_OCTETS / THREADS; i++) {
        const u32 octet = i * THREADS + threadIdx.x;
        own[i] = HEADER + OCTET * (octet + 1) <= room ? fractions[octet] : make_uint2(0, 0);
    }

    const uint4 header = *(const uint4 *)frame;
    const u64 counts = ((u64)header.w << 32 | header.z) >> 8;
    const u32 mask = (1 << COUNT_BITS) - 1;
    const u32 n0 = counts & mask, n1 = counts >> COUNT_BITS & mask;
    const u32 n2 = counts >> 2 * COUNT_BITS & mask, n3 = counts >> 3 * COUNT_BITS & mask;
    const u32 w0 = words_for(n0), w1 = words_for(n1), w2 = words_for(n2);
    if (n0 > MAX_ELEMENTS || n1 > n0 || n2 > n1 || n3 > n2) return;
    if (HEADER + CODES * w0 + 4 * (w0 + w1 + w2) + n3 > room) return;

    const u32 *codes = (const u32 *)(fractions + 2 * w0);
    const Level level0 = {codes, before, header.x};
    const Level level1 = {codes + w0, before + w0, header.x >> 24 | header.y << 8};
    const Level level2 = {codes + w0 + w1, before + w0 + w1, header.y >> 16 | header.z << 16};
    const u8 *unnamed = (const u8 *)(codes + w0 + w1 + w2);

    for (u32 i = threadIdx.x; i < n3; i += THREADS) ((u8 *)odd.octets)[i] = unnamed[i];
    count_passes(codes, w0 + w1 + w2, before);
    for (u32 octet = threadIdx.x; octet < 2 * w2; octet += THREADS) even.octets[octet] = expand(level2, octet, odd);
    __syncthreads();
    for (u32 octet = threadIdx.x; octet < 2 * w1; octet += THREADS) odd.octets[octet] = expand(level1, octet, even);
    __syncthreads();

    const bool full = n0 == MAX_ELEMENTS && skip == 0 && len == 2 * MAX_ELEMENTS && aligned(dst, 16);
#pragma unroll
    for (u32 i = 0; i < MAX_OCTETS / THREADS; i++) {
        const u32 octet = i * THREADS + threadIdx.x;
        if (full) {
            ((uint4 *)dst)[octet] = join(own[i], expand(level0, octet, odd));
        } else if (octet < 2 * w0) {
            store(dst, len, (int)(2 * OCTET * octet) - (int)skip, join(own[i], expand(level0, octet, odd)));
        }
    }
}

__device__ __forceinline__ void copy_plain(u8 *dst, const u8 *src, u32 len) {
    const u32 wide = aligned(dst, 16) && aligned(src, 16) ? len / 16 : 0;
    for (u32 i = threadIdx.x; i < wide; i += THREADS) ((uint4 *)dst)[i] = ((const uint4 *)src)[i];
    for (u32 i = 16 * wide + threadIdx.x; i < len; i += THREADS) dst[i] = src[i];
}

// Writes len raw bytes of a piece, from skip on. Its data has so many bytes of room.
__device__ __forceinline__ void decode_piece(u8 *dst, const u8 *data, u32 room, bool plain, u32 skip, u32 len) {
    if (!plain) {
        decode_frame(dst, data, room, skip, len);
    } else if (skip + len <= room) {
        copy_plain(dst, data + skip, len);
    }
}

#ifndef ONLY_FUNCTIONS
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) decode(unsigned char *base, const unsigned char *parcel) {
    const uint4 *table = (const uint4 *)parcel;
    const uint4 piece = table[blockIdx.x];
    const u32 size = table[gridDim.x].z, src = piece.z;
    if (src > size) return;
    decode_piece(base + ((u64)piece.y << 32 | piece.x), parcel + src, size - src, piece.w & PLAIN, piece.w & (PLAIN - 1), piece.w >> 16);
}
#endif
