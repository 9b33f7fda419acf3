/* What is the same in every exported library. `exporting/library.py` writes the tables. */
#include <stddef.h>
#include <stdint.h>

enum { UK_OK, UK_BAD_SIZES, UK_BAD_INDEX, UK_BAD_CPU, UK_BAD_ARGUMENT };
enum { UK_MAX_THREADS = 256, UK_SEAT_BYTES = 256 };

/* The head of a tape. `prologue`, `body` and `end` count words from its start. It is followed by
   the slot of each array's address, and then by an operand for each axis of each output. */
struct uk_tape {
    int64_t slots, threads_slot, workspace, prologue, body, end;
    int64_t arrays[];
};

/* One target's tapes, which `unpack` lays end to end in so many words. */
struct uk_variant {
    const char *target;
    int (*runs_here)(void);
    const int64_t *(*unpack)(void);
    size_t length;
};

struct uk_operand {
    int rank, itemsize;
};

/* These three come from the generated source. */
extern const int uk_inputs, uk_outputs;
extern const struct uk_operand uk_operands[];
extern const struct uk_variant uk_variants[]; /* the last has no target */

extern char uk_pool[];

const char *uk_target_name(void);
int uk_sizes(const int64_t *const *shapes, int threads, int64_t *const *output_shapes,
             size_t *bytes);
int uk_call(const void *const *arrays, const int64_t *const *shapes, int threads, void *workspace,
            size_t bytes);
