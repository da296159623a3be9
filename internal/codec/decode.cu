// Decodes a parcel, one block of threads a piece. docs/packing.md gives the formats.
//
// Whatever a frame holds, a block reads only the parcel and writes only its piece's
// destination. Every branch around a barrier depends on the piece and the header alone.
//
// Codes are expanded an octet at a time: eight of them. A thread writes a vector at a time: 16 raw
// bytes, next to its neighbour's, so a warp's stores are contiguous.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 256, WARP = 32;
constexpr u32 MAX_ELEMENTS = 8192, HEADER = 16, COUNT_BITS = 14, LEVELS = 3;
constexpr u32 CODES = 16; // in a word
constexpr u32 OCTET = 8, MAX_OCTETS = MAX_ELEMENTS / OCTET;
constexpr u32 MAX_WORDS = LEVELS * MAX_ELEMENTS / CODES;
constexpr u32 FRAME = 2 * MAX_ELEMENTS, VECTOR = 16;
constexpr u32 BF16 = 0, F8_E4M3 = 1, F16 = 2, F32 = 3;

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

struct Workspace {
    Plane even, odd; // odd ends up with the exponents of level 1
    u16 before[MAX_WORDS];
};

// The last word of a row of a parcel's table.
struct Form {
    u32 skip, dtype, len;
    bool plain;
};

__device__ __forceinline__ Form form_of(u32 word) { return {word % FRAME, word >> 14 & 3, word >> 16 & 0x7fff, word >> 31 != 0}; }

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

// Makes four 16-bit elements of their low and high bytes.
__device__ __forceinline__ uint2 zip(u32 low, u32 high) { return make_uint2(__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)); }

// Makes four BF16 elements of their fractions and exponents.
__device__ __forceinline__ uint2 merge(u32 fractions, u32 exponents) {
    const u32 low = (fractions & 0x7f7f7f7f) | (exponents << 7 & 0x80808080);
    const u32 high = (fractions & 0x80808080) | (exponents >> 1 & 0x7f7f7f7f);
    return zip(low, high);
}

// Makes four F8_E4M3 elements, of fractions in the low half of each byte.
__device__ __forceinline__ u32 merge_f8(u32 fractions, u32 exponents) {
    return (fractions & 0x07070707) | (exponents << 3 & 0x78787878) | (fractions << 4 & 0x80808080);
}

// Makes four F16 elements. The top two bits of their mantissas, and their signs, are the lowest of each byte.
__device__ __forceinline__ uint2 merge_f16(u32 low, u32 tops, u32 exponents, u32 signs) {
    return zip(low, (tops & 0x03030303) | (exponents << 2 & 0x7c7c7c7c) | (signs << 7 & 0x80808080));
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

// Fractions of any dtype but BF16 are padded to a multiple of 32 elements.
__device__ __forceinline__ u32 padded(u32 elements) { return (elements + 31) / 32 * 32; }

__device__ __forceinline__ u32 fraction_bytes(u32 dtype, u32 elements) {
    return dtype == BF16 ? CODES * words_for(elements) : padded(elements) / 8 * (dtype == F8_E4M3 ? 4 : dtype == F16 ? 11 : 24);
}

// Expands a strip's deeper levels, and calls write(elements, level0). Returns the strip's size, or
// zero, having written nothing, if its header is impossible or claims more than room bytes.
template <typename Write>
__device__ __forceinline__ u32 decode_strip(Workspace &w, u32 dtype, const u8 *__restrict__ data, u32 room, Write write) {
    const uint4 header = *(const uint4 *)data;
    const u64 counts = ((u64)header.w << 32 | header.z) >> 8;
    const u32 mask = (1 << COUNT_BITS) - 1;
    const u32 n0 = counts & mask, n1 = counts >> COUNT_BITS & mask;
    const u32 n2 = counts >> 2 * COUNT_BITS & mask, n3 = counts >> 3 * COUNT_BITS & mask;
    const u32 w0 = words_for(n0), w1 = words_for(n1), w2 = words_for(n2);
    if (n0 > MAX_ELEMENTS || n1 > n0 || n2 > n1 || n3 > n2) return 0;
    const u32 size = HEADER + fraction_bytes(dtype, n0) + 4 * (w0 + w1 + w2) + (dtype == F8_E4M3 ? (n3 + 1) / 2 : n3);
    if (size > room) return 0;

    const u32 *codes = (const u32 *)(data + HEADER) + fraction_bytes(dtype, n0) / 4;
    const Level level0 = {codes, w.before, header.x};
    const Level level1 = {codes + w0, w.before + w0, header.x >> 24 | header.y << 8};
    const Level level2 = {codes + w0 + w1, w.before + w0 + w1, header.y >> 16 | header.z << 16};
    const u8 *unnamed = (const u8 *)(codes + w0 + w1 + w2);

    for (u32 i = threadIdx.x; i < n3; i += THREADS) ((u8 *)w.odd.octets)[i] = dtype == F8_E4M3 ? unnamed[i / 2] >> i % 2 * 4 & 15 : unnamed[i];
    count_passes(codes, w0 + w1 + w2, w.before);
    for (u32 octet = threadIdx.x; octet < 2 * w2; octet += THREADS) w.even.octets[octet] = expand(level2, octet, w.odd);
    __syncthreads();
    for (u32 octet = threadIdx.x; octet < 2 * w1; octet += THREADS) w.odd.octets[octet] = expand(level1, octet, w.even);
    __syncthreads();
    write(n0, level0);
    return (size + 15) / 16 * 16;
}

// Writes len bytes, from skip on, of a strip that holds so many. make(i, vector) gives a thread's ith vector, of N.
template <u32 N, typename Make>
__device__ __forceinline__ void write_strip(u8 *__restrict__ dst, u32 held, u32 skip, u32 len, Make make) {
    const bool full = held == N * THREADS * VECTOR && skip == 0 && len == N * THREADS * VECTOR && aligned(dst, 16);
#pragma unroll
    for (u32 i = 0; i < N; i++) {
        const u32 vector = i * THREADS + threadIdx.x;
        if (full) {
            ((uint4 *)dst)[vector] = make(i, vector);
        } else if (VECTOR * vector < held) {
            store(dst, len, (int)(VECTOR * vector) - (int)skip, make(i, vector));
        }
    }
}

constexpr u32 FRAME_VECTORS = FRAME / VECTOR / THREADS; // of each thread

// A vector is an octet.
__device__ __forceinline__ void decode_bf16(Workspace &w, u8 *__restrict__ dst, const u8 *__restrict__ frame, u32 room, u32 skip, u32 len) {
    // The fractions are most of the frame, and lie where they do whatever the header says. So they are on their
    // way meanwhile. The other dtypes load theirs last: with these, they would spill registers.
    uint2 own[FRAME_VECTORS];
#pragma unroll
    for (u32 i = 0; i < FRAME_VECTORS; i++) {
        const u32 octet = i * THREADS + threadIdx.x;
        own[i] = HEADER + OCTET * (octet + 1) <= room ? ((const uint2 *)(frame + HEADER))[octet] : make_uint2(0, 0);
    }
    decode_strip(w, BF16, frame, room, [&](u32 n, const Level level0) {
        write_strip<FRAME_VECTORS>(dst, 2 * n, skip, len, [&](u32 i, u32 octet) { return join(own[i], expand(level0, octet, w.odd)); });
    });
}

// A vector is two octets.
__device__ __forceinline__ u32 decode_f8_strip(Workspace &w, u8 *__restrict__ dst, const u8 *__restrict__ strip, u32 room, u32 skip, u32 len) {
    return decode_strip(w, F8_E4M3, strip, room, [&](u32 n, const Level level0) {
        write_strip<FRAME_VECTORS / 2>(dst, n, skip, len, [&](u32, u32 vector) {
            const uint2 f = ((const uint2 *)(strip + HEADER))[vector];
            const uint2 a = expand(level0, 2 * vector, w.odd), b = expand(level0, 2 * vector + 1, w.odd);
            return make_uint4(merge_f8(f.x, a.x), merge_f8(f.x >> 4, a.y), merge_f8(f.y, b.x), merge_f8(f.y >> 4, b.y));
        });
    });
}

// A whole frame is two strips.
__device__ __forceinline__ void decode_f8(Workspace &w, u8 *__restrict__ dst, const u8 *__restrict__ frame, u32 room, u32 skip, u32 len) {
    const u32 passed = min(skip, MAX_ELEMENTS), taken = min(len, MAX_ELEMENTS - passed);
    const u32 size = decode_f8_strip(w, dst, frame, room, passed, taken);
    if (size == 0 || taken == len || size + HEADER > room) return;
    __syncthreads(); // the second overwrites the workspace
    decode_f8_strip(w, dst + taken, frame + size, room - size, skip - passed, len - taken);
}

// A vector is an octet.
__device__ __forceinline__ void decode_f16(Workspace &w, u8 *__restrict__ dst, const u8 *__restrict__ frame, u32 room, u32 skip, u32 len) {
    decode_strip(w, F16, frame, room, [&](u32 n, const Level level0) {
        const u32 *all_tops = (const u32 *)(frame + HEADER + padded(n)), *all_signs = all_tops + padded(n) / 16;
        write_strip<FRAME_VECTORS>(dst, 2 * n, skip, len, [&](u32, u32 octet) {
            const uint2 low = ((const uint2 *)(frame + HEADER))[octet], exponents = expand(level0, octet, w.odd);
            const u32 tops = all_tops[octet / 2] >> octet % 2 * 4, signs = all_signs[octet / 4] >> octet % 4 * 2;
            const uint2 a = merge_f16(low.x, tops, exponents.x, signs), b = merge_f16(low.y, tops >> 2, exponents.y, signs >> 1);
            return make_uint4(a.x, a.y, b.x, b.y);
        });
    });
}

// A vector is half an octet. The high half of an element is a BF16.
__device__ __forceinline__ void decode_f32(Workspace &w, u8 *__restrict__ dst, const u8 *__restrict__ frame, u32 room, u32 skip, u32 len) {
    decode_strip(w, F32, frame, room, [&](u32 n, const Level level0) {
        write_strip<FRAME_VECTORS>(dst, 4 * n, skip, len, [&](u32, u32 vector) {
            const uint2 low = ((const uint2 *)(frame + HEADER + padded(n)))[vector], exponents = expand(level0, vector / 2, w.odd);
            const uint2 high = merge(((const u32 *)(frame + HEADER))[vector], vector % 2 ? exponents.y : exponents.x);
            return make_uint4(__byte_perm(low.x, high.x, 0x5410), __byte_perm(low.x, high.x, 0x7632),
                              __byte_perm(low.y, high.y, 0x5410), __byte_perm(low.y, high.y, 0x7632));
        });
    });
}

__device__ __forceinline__ void copy_plain(u8 *dst, const u8 *src, u32 len) {
    const u32 wide = aligned(dst, 16) && aligned(src, 16) ? len / 16 : 0;
    for (u32 i = threadIdx.x; i < wide; i += THREADS) ((uint4 *)dst)[i] = ((const uint4 *)src)[i];
    for (u32 i = 16 * wide + threadIdx.x; i < len; i += THREADS) dst[i] = src[i];
}

// Writes a piece, whose data has so many bytes of room. A frame that is impossible is not written, or only its first strip.
__device__ __forceinline__ void decode_piece(u8 *dst, const u8 *data, u32 room, const Form f) {
    __shared__ Workspace w;
    if (f.plain) {
        if (f.skip + f.len <= room) copy_plain(dst, data + f.skip, f.len);
    } else if (room < HEADER || !aligned(data, 16)) {
        return;
    } else if (f.dtype == BF16) {
        decode_bf16(w, dst, data, room, f.skip, f.len);
    } else if (f.dtype == F8_E4M3) {
        decode_f8(w, dst, data, room, f.skip, f.len);
    } else if (f.dtype == F16) {
        decode_f16(w, dst, data, room, f.skip, f.len);
    } else {
        decode_f32(w, dst, data, room, f.skip, f.len);
    }
}

#ifndef ONLY_FUNCTIONS
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) decode(unsigned char *base, const unsigned char *parcel) {
    const uint4 *table = (const uint4 *)parcel;
    const uint4 piece = table[blockIdx.x];
    const u32 size = table[gridDim.x].z, src = piece.z;
    if (src > size) return;
    decode_piece(base + ((u64)piece.y << 32 | piece.x), parcel + src, size - src, form_of(piece.w));
}
#endif
