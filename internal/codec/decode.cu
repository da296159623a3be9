// Decodes a parcel, one block of threads a piece. docs/packing.md gives the formats.
//
// Whatever a frame holds, a block reads only the parcel and writes only its piece's
// destination. Every branch around a barrier depends on the piece and the header alone.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 256, WARP = 32;
constexpr u32 MAX_ELEMENTS = 8192, HEADER = 16, COUNT_BITS = 14;
constexpr u32 CODES = 16; // in a word, which is what a thread takes at a time
constexpr u32 PASS_ON = 3;
constexpr u32 PLAIN = 0x8000;

struct Level {
    const u32 *codes;
    u32 words;
    u32 named;  // three exponents, a byte each
    u32 passed; // how many exponents the deeper level has
};

__device__ __forceinline__ u32 words_for(u32 elements) { return (elements + CODES - 1) / CODES; }

__device__ __forceinline__ bool aligned(const void *p, u32 unit) { return (u64)p % unit == 0; }

// Returns total plus the counts of the threads before this one, and adds all their counts to total.
__device__ __forceinline__ u32 scan(u32 count, u32 &total) {
    __shared__ u32 warp_sums[THREADS / WARP];
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    u32 sum = count;
#pragma unroll
    for (u32 step = 1; step < WARP; step *= 2) {
        const u32 below = __shfl_up_sync(~0u, sum, step);
        if (lane >= step) sum += below;
    }
    __syncthreads(); // the last scan's sums have been read
    if (lane == WARP - 1) warp_sums[warp] = sum;
    __syncthreads();

    u32 before = total + sum - count;
#pragma unroll
    for (u32 w = 0; w < THREADS / WARP; w++) {
        if (w < warp) before += warp_sums[w];
        total += warp_sums[w];
    }
    return before;
}

// Calls emit with the index and the 16 exponents of each word of a level. The
// barriers of scan order that after the writes to deeper, and after the previous level's reads.
template <typename Emit>
__device__ __forceinline__ void expand(const Level level, const u8 *deeper, Emit emit) {
    u32 taken = 0;
    for (u32 first = 0; first < level.words; first += THREADS) {
        const u32 word = first + threadIdx.x;
        const u32 codes = word < level.words ? level.codes[word] : 0;
        u32 next = scan(__popc(codes & codes >> 1 & 0x55555555), taken);
        if (word >= level.words) continue;

        u32 quads[CODES / 4] = {};
#pragma unroll
        for (u32 i = 0; i < CODES; i++) {
            const u32 code = codes >> 2 * i & 3;
            u32 exponent = level.named >> 8 * code & 0xff;
            if (code == PASS_ON && next < level.passed) exponent = deeper[next++];
            quads[i / 4] |= exponent << 8 * (i % 4);
        }
        emit(word, make_uint4(quads[0], quads[1], quads[2], quads[3]));
    }
}

// Makes eight bytes, four elements, of their fractions and exponents.
__device__ __forceinline__ void merge(u32 fractions, u32 exponents, u32 *out) {
    const u32 low = (fractions & 0x7f7f7f7f) | (exponents << 7 & 0x80808080);
    const u32 high = (fractions & 0x80808080) | (exponents >> 1 & 0x7f7f7f7f);
    out[0] = __byte_perm(low, high, 0x5140);
    out[1] = __byte_perm(low, high, 0x7362);
}

// Writes at dst + at those of 32 bytes that fall inside [dst, dst + len).
__device__ __forceinline__ void store(u8 *dst, int len, int at, const u32 *raw) {
    if (at <= -32 || at >= len) return;
    const bool whole = at >= 0 && at + 32 <= len;
    if (whole && aligned(dst + at, 16)) {
        uint4 *to = (uint4 *)(dst + at);
        to[0] = make_uint4(raw[0], raw[1], raw[2], raw[3]);
        to[1] = make_uint4(raw[4], raw[5], raw[6], raw[7]);
    } else if (whole && aligned(dst + at, 2)) {
#pragma unroll
        for (int i = 0; i < 16; i++) ((u16 *)(dst + at))[i] = (u16)(raw[i / 2] >> 16 * (i % 2));
    } else {
#pragma unroll
        for (int i = 0; i < 32; i++) {
            if (at + i >= 0 && at + i < len) dst[at + i] = (u8)(raw[i / 4] >> 8 * (i % 4));
        }
    }
}

// Writes nothing if the header is impossible, or claims more than room bytes.
__device__ __forceinline__ void decode_frame(u8 *dst, const u8 *frame, u32 room, u32 skip, u32 len) {
    __shared__ uint4 even[MAX_ELEMENTS / CODES], odd[MAX_ELEMENTS / CODES]; // the exponents of two levels
    if (room < HEADER || !aligned(frame, 16)) return;

    const uint4 header = *(const uint4 *)frame;
    const u64 counts = ((u64)header.w << 32 | header.z) >> 8;
    const u32 mask = (1 << COUNT_BITS) - 1;
    const u32 n0 = counts & mask, n1 = counts >> COUNT_BITS & mask;
    const u32 n2 = counts >> 2 * COUNT_BITS & mask, n3 = counts >> 3 * COUNT_BITS & mask;
    const u32 w0 = words_for(n0), w1 = words_for(n1), w2 = words_for(n2);
    if (n0 > MAX_ELEMENTS || n1 > n0 || n2 > n1 || n3 > n2) return;
    if (HEADER + CODES * w0 + 4 * (w0 + w1 + w2) + n3 > room) return;

    const uint4 *fractions = (const uint4 *)(frame + HEADER);
    const u32 *codes = (const u32 *)(fractions + w0);
    const Level level0 = {codes, w0, header.x & 0xffffff, n1};
    const Level level1 = {codes + w0, w1, (header.x >> 24 | header.y << 8) & 0xffffff, n2};
    const Level level2 = {codes + w0 + w1, w2, (header.y >> 16 | header.z << 16) & 0xffffff, n3};
    const u8 *unnamed = (const u8 *)(codes + w0 + w1 + w2);

    expand(level2, unnamed, [&](u32 word, uint4 exponents) { even[word] = exponents; });
    expand(level1, (const u8 *)even, [&](u32 word, uint4 exponents) { odd[word] = exponents; });
    expand(level0, (const u8 *)odd, [&](u32 word, uint4 exponents) {
        const uint4 f = fractions[word];
        u32 raw[8];
        merge(f.x, exponents.x, raw);
        merge(f.y, exponents.y, raw + 2);
        merge(f.z, exponents.z, raw + 4);
        merge(f.w, exponents.w, raw + 6);
        store(dst, len, (int)(2 * CODES * word) - (int)skip, raw);
    });
}

__device__ __forceinline__ void copy_plain(u8 *dst, const u8 *src, u32 len) {
    const u32 wide = aligned(dst, 16) && aligned(src, 16) ? len / 16 : 0;
    for (u32 i = threadIdx.x; i < wide; i += THREADS) ((uint4 *)dst)[i] = ((const uint4 *)src)[i];
    for (u32 i = 16 * wide + threadIdx.x; i < len; i += THREADS) dst[i] = src[i];
}

extern "C" __global__ void __launch_bounds__(THREADS) decode(unsigned char *base, const unsigned char *parcel) {
    const uint4 *table = (const uint4 *)parcel;
    const uint4 piece = table[blockIdx.x];
    const u32 size = table[gridDim.x].z, src = piece.z;
    const u32 skip = piece.w & (PLAIN - 1), len = piece.w >> 16;
    if (src > size) return;

    u8 *dst = base + ((u64)piece.y << 32 | piece.x);
    if (!(piece.w & PLAIN)) {
        decode_frame(dst, parcel + src, size - src, skip, len);
    } else if (skip + len <= size - src) {
        copy_plain(dst, parcel + src + skip, len);
    }
}
