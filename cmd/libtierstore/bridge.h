// What the library's C and Go halves share.
#include <stdlib.h>

#include "tierstore.h"

// Go has no const, so its exports get theirs through these.
typedef const char const_char;
typedef const char *const const_string;
typedef const tierstore_buffer const_buffer;
typedef const tierstore_choices const_choices;
typedef const tierstore_target const_target;
typedef const tierstore_weight const_weight;

// Records this thread's latest failure, and takes over the malloc'ed message.
__attribute__((visibility("hidden"))) void set_failure(char *message, int64_t needed);
