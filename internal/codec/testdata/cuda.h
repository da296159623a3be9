// What our kernels use of CUDA, on the CPU, with a real thread for each of a block's.
#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __popc __builtin_popcount

struct alignas(8) uint2 { unsigned x, y; };
static uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
struct alignas(16) uint4 { unsigned x, y, z, w; };
static uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

constexpr unsigned threads = 256, lanes = 32;
static thread_local struct { unsigned x; } threadIdx, blockIdx, gridDim;
static pthread_barrier_t block, warps[threads / lanes];

static void __syncthreads() { pthread_barrier_wait(&block); }

// Gives each lane the value of the one that it names.
template <typename T>
static T exchange(T value, unsigned lane) {
    static T values[2][threads]; // used in turn, so that one barrier is enough
    static thread_local unsigned turn;
    const unsigned t = threadIdx.x;
    values[turn ^= 1][t] = value;
    pthread_barrier_wait(&warps[t / lanes]);
    return values[turn][t / lanes * lanes + lane];
}

template <typename T>
static T __shfl_up_sync(unsigned, T value, unsigned step) {
    return exchange(value, threadIdx.x % lanes - (threadIdx.x % lanes >= step ? step : 0));
}

template <typename T>
static T __shfl_xor_sync(unsigned, T value, unsigned mask) { return exchange(value, threadIdx.x % lanes ^ mask); }

#define atomicAdd(p, n) __atomic_fetch_add(p, n, __ATOMIC_RELAXED)
#define atomicSub(p, n) __atomic_fetch_sub(p, n, __ATOMIC_RELAXED)
#define atomicExch(p, n) __atomic_exchange_n(p, n, __ATOMIC_RELAXED)
#define __threadfence()
#define __trap abort
#define clock64() (1ll << 30) * clock()
using std::max, std::min;

static unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
    const unsigned long long both = (unsigned long long)y << 32 | x;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= (both >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

static unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long long)high << 32 | low) >> (shift < 32 ? shift : 32);
}

static unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) { return __funnelshift_rc(low, high, shift % 32); }

// Runs one block after another.
template <typename Kernel>
static void launch(unsigned blocks, Kernel kernel) {
    pthread_barrier_init(&block, nullptr, threads);
    for (auto &warp : warps) pthread_barrier_init(&warp, nullptr, lanes);
    std::vector<std::thread> all;
    for (unsigned t = 0; t < threads; t++) {
        all.emplace_back([&, t] {
            threadIdx.x = t, gridDim.x = blocks;
            for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
                kernel();
                __syncthreads();
            }
        });
    }
    for (auto &thread : all) thread.join();
}
