#include <stddef.h>
#include <stdint.h>

void nofork_install(void);
void nofork_memory(uintptr_t at, size_t size);
void nofork_forget_memory(uintptr_t at);
void nofork_descriptor(int fd);
