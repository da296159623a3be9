// An expert table. choose gives the chosen experts of a layer their slots, and lists what must be
// brought there. move brings it, from pinned RAM or from a cell, and decodes it on the way.
//
// choose is the twin of Slots in package prefetch, which explains the policy. The structs are those
// of pool.go. This file follows decode.cu, whose functions it uses.

constexpr int NOWHERE = -1;
constexpr u32 CERTAIN = 1 << 16, HEAT_DECAY = 5, FRESH_SHARE = 3, LEAST_CHANCE = 64;
constexpr u32 HELD = 0, SPARE = ~1u, EMPTY = ~0u;
constexpr u32 MAX_SLOTS = 1024, CHUNK = FRAME, LINE = 128;

struct Expert {
    const u8 *source; // in RAM
    u32 bytes, pieces; // with no pieces, it is raw
    u32 heat, fresh;
    int slot, cell;
};

struct Place {
    int expert;
    u32 borrowed, call, urge;
};

struct Transfer {
    int expert, slot, cell;
    u32 from_ram;
};

// A tensor of an expert: where it lies in the raw form, and where in slot 0.
struct Item {
    u64 at, bytes;
    u8 *first;
    u64 stride;
};

enum { CHOSEN, FETCHED, FETCHED_BYTES, OUT_OF_RANGE, TOTALS };

struct Pool {
    u32 layers, experts, slots, cells, items, calls;
    u32 counts[2]; // of transfers, on demand and ahead
    u32 moving;    // how many blocks of a move ahead have yet to finish
    u32 unused;
    u8 *cell_memory;
    u64 cell_bytes;
    Expert *all;
    Place *places;
    Item *item;
    Transfer *transfers[2];
    int *map;    // the slot of each expert of the latest call's layer, if that call brought it
    u32 *wanted; // for each expert of a layer
    volatile u64 *report; // in RAM
    u64 totals[TOTALS];
};

__device__ __forceinline__ void load(Pool &shared, const Pool *pool) {
    if (threadIdx.x < sizeof(Pool) / 8) ((u64 *)&shared)[threadIdx.x] = ((const u64 *)pool)[threadIdx.x];
    __syncthreads();
}

struct Victim {
    u32 place, urge;
};

// Finds up to n indices in [from, to) whose keys are not HELD: the highest key first, and the lowest index among equals.
// A thread keeps the best of its own, and only the winner of a round looks again.
template <typename Key>
__device__ u32 take(Key key, u32 from, u32 to, u32 n, Victim *victims) {
    __shared__ u64 of_warp[2][THREADS / WARP];
    const auto best_up_to = [&](u64 limit) {
        u64 best = 0;
        for (u32 i = from + threadIdx.x; i < to; i += THREADS) {
            const u64 ranked = (u64)key(i) << 32 | ~i;
            if (ranked >> 32 != HELD && ranked <= limit && ranked > best) best = ranked;
        }
        return best;
    };
    u64 own = n ? best_up_to(~0ull) : 0;
    u32 found = 0;
    for (; found < n; found++) {
        u64 best = own;
        for (u32 step = WARP / 2; step > 0; step /= 2) {
            const u64 other = __shfl_xor_sync(~0u, best, step);
            if (other > best) best = other;
        }
        if (threadIdx.x % WARP == 0) of_warp[found % 2][threadIdx.x / WARP] = best;
        __syncthreads();
        for (u32 w = 0; w < THREADS / WARP; w++) best = of_warp[found % 2][w] > best ? of_warp[found % 2][w] : best;
        if (best == 0) break;
        if (best == own) {
            victims[found] = {~(u32)best, (u32)(best >> 32)};
            own = best_up_to(best - 1);
        }
    }
    __syncthreads();
    return found;
}

__device__ __forceinline__ u32 wait_of(const Pool &p, const Expert &e, u32 calls) {
    const u32 chance = min(e.heat, CERTAIN) * (16 - FRESH_SHARE) / 16 + (e.fresh ? CERTAIN / 16 * FRESH_SHARE : 0);
    return calls * 64 + p.layers * (64 * CERTAIN / max(chance, LEAST_CHANCE) - 64);
}

__device__ void set_urges(const Pool &p, u32 layer, bool ahead) {
    for (u32 i = threadIdx.x; i < p.slots + p.cells; i += THREADS) {
        const Place place = p.places[i];
        u32 urge = EMPTY;
        if (place.expert != NOWHERE) {
            const u32 at = place.expert / p.experts;
            const Expert e = p.all[place.expert];
            if ((at == layer && p.wanted[place.expert % p.experts]) || (ahead && i < p.slots && place.call == p.calls)) {
                urge = HELD;
            } else if ((i < p.slots && e.cell != NOWHERE) || place.borrowed) {
                urge = SPARE;
            } else {
                urge = wait_of(p, e, (at + p.layers - layer - 1) % p.layers + 1);
            }
        }
        p.places[i].urge = urge;
    }
    __syncthreads();
}

__device__ void learn(const Pool &p, Expert *own) {
    for (u32 i = threadIdx.x; i < p.experts; i += THREADS) {
        const Expert e = own[i];
        const u32 fresh = own[i].fresh = p.wanted[i];
        own[i].heat = e.heat - (e.heat >> HEAT_DECAY) + (fresh ? CERTAIN >> HEAT_DECAY : 0);
        if (fresh && e.slot != NOWHERE) p.places[e.slot].borrowed = 0;
        if (fresh && e.cell != NOWHERE) p.places[e.cell].borrowed = 0;
    }
    __syncthreads();
}

__device__ __forceinline__ int &link_of(const Pool &p, u32 place, int expert) {
    return place < p.slots ? p.all[expert].slot : p.all[expert].cell;
}

__device__ void vacate(const Pool &p, const Victim *victims, u32 n) {
    for (u32 i = threadIdx.x; i < n; i += THREADS) {
        const u32 place = victims[i].place;
        if (p.places[place].expert != NOWHERE) link_of(p, place, p.places[place].expert) = NOWHERE;
        p.places[place].expert = NOWHERE;
    }
}

__device__ __forceinline__ void occupy(const Pool &p, u32 place, int expert, bool borrowed) {
    link_of(p, place, expert) = place, p.places[place].expert = expert, p.places[place].borrowed = borrowed;
}

__device__ __forceinline__ long long choice_at(const void *choices, u64 i, bool wide) {
    return wide ? ((const long long *)choices)[i] : ((const int *)choices)[i];
}

// The experts in [first, end) that are among the choices are wanted, or with no choices all of them.
// With a limit, it works ahead of that call, and the move that follows has so many blocks.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    choose(Pool *pool, u32 layer, u32 first, u32 end, const void *choices, u64 count, u32 wide, void *slots, u32 limit, u32 blocks) {
    __shared__ Pool p;
    __shared__ Victim needy[MAX_SLOTS], taken[MAX_SLOTS], others[MAX_SLOTS];
    __shared__ u32 chosen, missing, out_of_range;
    __shared__ u64 bytes;
    const bool ahead = limit > 0;
    if (threadIdx.x == 0) {
        // No event can order a replay after a move ahead that an abandoned pass has left running.
        for (const long long began = clock64(); *(volatile u32 *)&pool->moving;) {
            if (clock64() - began > 1ll << 36) __trap();
        }
        __threadfence();
        chosen = missing = out_of_range = 0, bytes = 0;
    }
    load(p, pool);
    Expert *own = p.all + layer * p.experts;

    for (u32 e = threadIdx.x; e < p.experts; e += THREADS) p.wanted[e] = !choices && ahead && first <= e && e < end;
    __syncthreads();
    for (u64 i = threadIdx.x; i < count; i += THREADS) {
        const long long e = choice_at(choices, i, wide);
        if (first <= e && e < end && !atomicExch(&p.wanted[e], 1)) atomicAdd(&chosen, 1);
        if (first == 0 && !ahead && (e < NOWHERE || e >= p.experts)) atomicAdd(&out_of_range, 1);
    }
    __syncthreads();
    const bool learns = !ahead && end - first == p.experts && 2 * chosen <= p.experts;
    if (learns) learn(p, own);
    set_urges(p, layer, ahead);

    const auto urge = [&](u32 place) { return p.places[place].urge; };
    const auto lacks = [&](u32 e) { return (u32)(p.wanted[e] && own[e].slot == NOWHERE && !(ahead && own[e].cell != NOWHERE)); };
    u32 n = take(lacks, first, end, ahead ? min(limit, MAX_SLOTS) : MAX_SLOTS, needy), n_others = 0;
    const u32 places = p.slots + p.cells;
    n = take(urge, ahead && p.cells ? p.slots : 0, ahead ? places : p.slots, n, taken);
    for (u32 i = threadIdx.x; i < n; i += THREADS) {
        p.places[taken[i].place].urge = HELD;
        if ((needy[i].urge = own[needy[i].place].cell == NOWHERE)) atomicAdd(&missing, 1), atomicAdd(&bytes, (u64)own[needy[i].place].bytes);
    }
    __syncthreads();
    if (!ahead && p.cells) {
        const auto if_empty = [&](u32 place) { return learns || urge(place) == EMPTY ? urge(place) : HELD; };
        n_others = take(if_empty, learns ? 0 : p.slots, places, missing, others);
    }

    vacate(p, taken, n);
    vacate(p, others, n_others);
    __syncthreads();
    for (u32 i = threadIdx.x; i < n; i += THREADS) {
        const int e = layer * p.experts + needy[i].place;
        const u32 from_ram = needy[i].urge;
        occupy(p, taken[i].place, e, !learns && taken[i].urge != EMPTY);
        u32 earlier = 0;
        for (u32 j = 0; j < i; j++) earlier += needy[j].urge;
        if (from_ram && earlier < n_others && others[earlier].place >= p.slots) occupy(p, others[earlier].place, e, false);
        const int cell = p.all[e].cell;
        p.transfers[ahead][i] = {e, p.all[e].slot, cell == NOWHERE ? NOWHERE : cell - (int)p.slots, from_ram};
    }
    __syncthreads();

    if (threadIdx.x == 0) {
        pool->counts[ahead] = n, pool->calls = p.calls + !ahead, pool->moving = blocks;
    }
    if (threadIdx.x < TOTALS) {
        const u64 more[TOTALS] = {ahead ? 0 : chosen, missing, bytes, out_of_range};
        p.report[threadIdx.x] = pool->totals[threadIdx.x] = p.totals[threadIdx.x] + more[threadIdx.x];
    }
    if (ahead) return;
    for (u32 e = threadIdx.x; e < p.experts; e += THREADS) {
        const int slot = p.map[e] = p.wanted[e] ? own[e].slot : NOWHERE;
        if (slot != NOWHERE) p.places[slot].call = p.calls + 1;
    }
    for (u64 i = threadIdx.x; slots && i < count; i += THREADS) {
        const long long e = choice_at(choices, i, wide);
        const int slot = first <= e && e < end ? own[e].slot : NOWHERE;
        if (wide) {
            ((long long *)slots)[i] = slot;
        } else {
            ((int *)slots)[i] = slot;
        }
    }
}

// Copies [from, to) of an expert into shared memory, and into its cell if it gets one. Each warp asks for whole
// lines, and all its loads are under way before the first is used: RAM answers a small or lone request slowly.
__device__ __forceinline__ void stage(uint4 *staged, const u8 *source, u8 *cell, u32 from, u32 to) {
    constexpr u32 ROUNDS = (CHUNK + 256 + LINE) / 16 / THREADS + 1;
    const int lead = (u64)(source + from) % LINE / 16, words = (to - from + 15) / 16;
    uint4 loaded[ROUNDS] = {}; // left unset, it would hold registers from one piece to the next
#pragma unroll
    for (u32 round = 0; round < ROUNDS; round++) {
        const int i = round * THREADS + threadIdx.x - lead;
        if (i >= 0 && i < words) loaded[round] = ((const uint4 *)(source + from))[i];
    }
#pragma unroll
    for (u32 round = 0; round < ROUNDS; round++) {
        const int i = round * THREADS + threadIdx.x - lead;
        if (i < 0 || i >= words) continue;
        staged[i] = loaded[round];
        if (cell) ((uint4 *)(cell + from))[i] = loaded[round];
    }
}

// Brings one piece of a packed expert, or one chunk of a raw one.
__device__ __forceinline__ void move_piece(const Pool &p, const Transfer t, const Expert &e, u32 index) {
    __shared__ uint4 staged[(CHUNK + 256) / 16];
    u8 *cell = t.cell == NOWHERE ? nullptr : p.cell_memory + t.cell * p.cell_bytes;
    const u8 *source = t.from_ram ? e.source : cell;
    if (!t.from_ram) cell = nullptr;

    u32 at = index * CHUNK; // an expert is under 1 GiB
    u32 from = at, to = min(from + CHUNK, e.bytes);
    Form form = {0, 0, to - from, true};
    if (e.pieces) {
        __shared__ uint4 rows[2];
        if (threadIdx.x < 2) {
            rows[threadIdx.x] = ((const uint4 *)source)[index + threadIdx.x];
            if (cell && (threadIdx.x == 0 || index + 1 == e.pieces)) ((uint4 *)cell)[index + threadIdx.x] = rows[threadIdx.x];
        }
        __syncthreads();
        const uint4 piece = rows[0];
        at = piece.x, form = form_of(piece.w);
        from = min(piece.z, e.bytes) / 16 * 16, to = min(max(from, rows[1].z), min(from + CHUNK + 256, e.bytes));
    }
    stage(staged, source, cell, from, to);
    __syncthreads();
    for (u32 i = 0; t.slot != NOWHERE && i < p.items; i++) { // a piece may span tensors that lie side by side
        const Item item = p.item[i];
        const u32 start = max(at, (u32)item.at), stop = min(at + form.len, (u32)(item.at + item.bytes));
        if (start >= stop) continue;
        const Form within = {form.skip + (start - at), form.dtype, stop - start, form.plain};
        decode_piece(item.first + t.slot * item.stride + (start - item.at), (const u8 *)staged, to - from, within);
        __syncthreads();
    }
    __syncthreads();
}

// The first blocks bring what lies in RAM, and the others meanwhile what lies in cells.
extern "C" __global__ void __launch_bounds__(THREADS, 4) move(Pool *pool, u32 ahead, u32 readers) {
    __shared__ Pool p;
    __shared__ Expert e; // which spares the decoder registers
    load(p, pool);
    const bool reads_ram = blockIdx.x < readers;
    const u32 team = reads_ram ? readers : gridDim.x - readers;
    u32 index = reads_ram ? blockIdx.x : blockIdx.x - readers;
    for (u32 i = 0; i < p.counts[ahead]; i++) {
        const Transfer t = p.transfers[ahead][i];
        if (t.from_ram != reads_ram) continue;
        __syncthreads();
        if (threadIdx.x == 0) e = p.all[t.expert];
        __syncthreads();
        const u32 pieces = e.pieces ? e.pieces : (e.bytes + CHUNK - 1) / CHUNK;
        for (; index < pieces; index += team) move_piece(p, t, e, index);
        index -= pieces;
    }
    if (ahead) {
        __threadfence();
        __syncthreads();
        if (threadIdx.x == 0) atomicSub(&pool->moving, 1);
    }
}
