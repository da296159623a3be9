// Runs experts.cu and turn.cu on the CPU, in a file that it maps where the test has it.
// Usage: host FILE ADDRESS BYTES. Each line of input is a launch, KERNEL BLOCKS and ten arguments, and gets a line back.
#include <fcntl.h>
#include <sys/mman.h>

#include <iostream>
#include <string>

#include "../../codec/testdata/cuda.h"
#define ONLY_FUNCTIONS
#include "../../codec/decode.cu"
#include "../experts.cu"
#include "../turn.cu"

int main(int, char **argv) {
    void *const at = (void *)atoll(argv[2]);
    if (mmap(at, atoll(argv[3]), PROT_READ | PROT_WRITE, MAP_SHARED, open(argv[1], O_RDWR), 0) != at) return 1;
    std::string name;
    for (u64 blocks, a[10]; std::cin >> name >> blocks; std::cout << std::endl) {
        for (u64 &argument : a) std::cin >> argument;
        if (name == "turn") turn((u64 *)a[0], a[1], a[2], a[3]);
        if (name == "move") launch(blocks, [&] { move((Pool *)a[0], a[1], a[2]); });
        if (name == "choose") launch(blocks, [&] { choose((Pool *)a[0], a[1], a[2], a[3], (void *)a[4], a[5], a[6], (void *)a[7], a[8], a[9]); });
    }
}
