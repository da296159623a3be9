// Runs decode.cu on the CPU.
// Usage: host PIECES PARCEL_BYTES MEMORY_BYTES, with both on standard input. It prints the memory.
#include <cstdio>

#include "cuda.h"
#include "../decode.cu"

int main(int, char **argv) {
    const unsigned pieces = atoi(argv[1]);
    std::vector<unsigned char> parcel(atoi(argv[2])), memory(atoi(argv[3]));
    if (!fread(parcel.data(), parcel.size(), 1, stdin) || !fread(memory.data(), memory.size(), 1, stdin)) return 1;

    launch(pieces, [&] { decode(memory.data(), parcel.data()); });
    return !fwrite(memory.data(), memory.size(), 1, stdout);
}
