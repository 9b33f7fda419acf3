/* Chooses a target when the library is loaded, and a tape at each call. */
#include "engine.h"

enum { CACHE_LINE = 64 };
#define MAX_BYTES ((int64_t)1 << 47) /* no process has more */

/* The interpreter, which is generated code. The second also fails where arithmetic overflows. */
int64_t uk_walk(const int64_t *first, const int64_t *end, int64_t *frame);
int64_t uk_checked_walk(const int64_t *first, const int64_t *end, int64_t *frame);

static const struct uk_variant *chosen;
static const int64_t *tapes;
static int64_t max_slots;

static const struct uk_tape *tape_at(size_t offset) {
    return offset < chosen->length ? (const struct uk_tape *)(tapes + offset) : NULL;
}

__attribute__((constructor)) static void choose_a_target(void) {
    const struct uk_variant *variant = uk_variants;
    while (variant->target && !variant->runs_here()) variant++;
    if (!variant->target) return;
    chosen = variant;
    tapes = variant->unpack();
    const struct uk_tape *tape;
    for (size_t offset = 0; (tape = tape_at(offset)); offset += tape->end)
        if (tape->slots > max_slots) max_slots = tape->slots;
}

const char *uk_target_name(void) { return chosen ? chosen->target : NULL; }

static int64_t value_of(int64_t operand, const int64_t *frame) {
    return operand & 1 ? frame[operand >> 1] : operand >> 1;
}

/* Each array's sizes follow its address in the frame. Returns -1 if they are not possible. */
static int64_t bytes_of(const struct uk_tape *tape, int array, const int64_t *frame) {
    int64_t bytes = uk_operands[array].itemsize;
    for (int axis = 0; axis < uk_operands[array].rank; axis++) {
        int64_t size = frame[tape->arrays[array] + 1 + axis];
        if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes) || bytes > MAX_BYTES) return -1;
    }
    return bytes;
}

/* Whether the tape serves these sizes. If so, the frame is ready but for the addresses. */
static int serves(const struct uk_tape *tape, const int64_t *const *shapes, int threads,
                  int64_t *frame) {
    const int64_t *words = (const int64_t *)tape, *sizes = tape->arrays + uk_inputs + uk_outputs;
    frame[tape->threads_slot] = threads < UK_MAX_THREADS ? threads : UK_MAX_THREADS;
    for (int k = 0; k < uk_inputs; k++) {
        for (int axis = 0; axis < uk_operands[k].rank; axis++)
            frame[tape->arrays[k] + 1 + axis] = shapes[k][axis];
        if (bytes_of(tape, k, frame) < 0) return 0;
    }
    if (uk_checked_walk(words + tape->prologue, words + tape->body, frame) != 1) return 0;
    for (int k = uk_inputs; k < uk_inputs + uk_outputs; k++) {
        for (int axis = 0; axis < uk_operands[k].rank; axis++)
            frame[tape->arrays[k] + 1 + axis] = value_of(*sizes++, frame);
        if (bytes_of(tape, k, frame) < 0) return 0;
    }
    return (uint64_t)value_of(tape->workspace, frame) <= MAX_BYTES;
}

static int find_a_tape(const int64_t *const *shapes, int threads, int64_t *frame,
                       const struct uk_tape **found) {
    if (!chosen) return UK_BAD_CPU;
    if (threads < 1) return UK_BAD_ARGUMENT;
    for (int k = 0; k < uk_inputs; k++)
        if (uk_operands[k].rank && !shapes[k]) return UK_BAD_ARGUMENT;
    for (size_t offset = 0; (*found = tape_at(offset)); offset += (*found)->end)
        if (serves(*found, shapes, threads, frame)) return UK_OK;
    return UK_BAD_SIZES;
}

/* With room to start on a cache line, so that the caller's memory need not. */
static size_t workspace_bytes(const struct uk_tape *tape, const int64_t *frame) {
    int64_t bytes = value_of(tape->workspace, frame);
    return bytes ? bytes + CACHE_LINE - 1 : 0;
}

int uk_sizes(const int64_t *const *shapes, int threads, int64_t *const *output_shapes,
             size_t *bytes) {
    int64_t frame[max_slots + 1];
    const struct uk_tape *tape;
    int status = find_a_tape(shapes, threads, frame, &tape);
    if (status != UK_OK) return status;
    for (int k = 0; k < uk_outputs; k++)
        for (int axis = 0; output_shapes[k] && axis < uk_operands[uk_inputs + k].rank; axis++)
            output_shapes[k][axis] = frame[tape->arrays[uk_inputs + k] + 1 + axis];
    if (bytes) *bytes = workspace_bytes(tape, frame);
    return UK_OK;
}

struct extent {
    uintptr_t start, end;
};

/* Whether memory that is to be written shares no byte with any of those before it. */
static int is_apart(const struct extent *extents, int position) {
    struct extent own = extents[position];
    for (int k = 0; k < position && own.start < own.end; k++) {
        struct extent other = extents[k];
        if (other.start < other.end && other.start < own.end && own.start < other.end) return 0;
    }
    return 1;
}

int uk_call(const void *const *arrays, const int64_t *const *shapes, int threads, void *workspace,
            size_t bytes) {
    int64_t frame[max_slots + 1];
    const struct uk_tape *tape;
    int status = find_a_tape(shapes, threads, frame, &tape), count = uk_inputs + uk_outputs;
    if (status != UK_OK) return status;

    struct extent extents[count + 1];
    for (int k = 0; k < count; k++) {
        uintptr_t start = (uintptr_t)arrays[k];
        extents[k] = (struct extent){start, start + bytes_of(tape, k, frame)};
        if (!start || start % uk_operands[k].itemsize) return UK_BAD_ARGUMENT;
        if (k >= uk_inputs && !is_apart(extents, k)) return UK_BAD_ARGUMENT;
        frame[tape->arrays[k]] = start;
    }
    size_t wanted = workspace_bytes(tape, frame);
    uintptr_t start = (uintptr_t)workspace;
    extents[count] = (struct extent){start, start + wanted};
    if (bytes < wanted || (wanted && !start) || !is_apart(extents, count)) return UK_BAD_ARGUMENT;
    frame[0] = start + (-start & (CACHE_LINE - 1));

    const int64_t *words = (const int64_t *)tape;
    return uk_walk(words + tape->body, words + tape->end, frame) == 1 ? UK_OK : UK_BAD_INDEX;
}
