// Ends a stretch of a schedule's steps. The host cannot see a graph's replays, so this
// checks on the device that each begins where the last stretch ended, and counts it.
// The log lies in pinned RAM, and has the layout of TurnLog in turn.go.

typedef unsigned long long u64;

extern "C" __global__ void turn(volatile u64 *log, u64 from, u64 to, u64 replayed) {
    const u64 next = log[0], faults = log[1], began = log[2 + 2 * from], ended = log[3 + 2 * to];
    log[0] = to;
    if (from != 0 && from != next) log[1] = faults + 1;
    if (replayed) log[2 + 2 * from] = began + 1, log[3 + 2 * to] = ended + 1;
}
