/* Calls the kernel that model.py configures. README.md says how to build it. */
#include <stdio.h>
#include <stdlib.h>

#include "level.h"

enum { THREADS = 2 };

static int fail(const char *what, int status) {
    fprintf(stderr, "%s failed with status %d; see level.h\n", what, status);
    return EXIT_FAILURE;
}

int main(void) {
    const float frames[] = {3, -3, 3, -3, 0, 0, 0, 8};
    const int64_t shape[] = {2, 4};
    int64_t out_shape[2];
    size_t bytes;

    int status = level_plan(shape, THREADS, out_shape, &bytes);
    if (status != LEVEL_OK) return fail("level_plan", status);

    float *out = malloc(out_shape[0] * out_shape[1] * sizeof *out);
    void *workspace = malloc(bytes);
    status = level_run(frames, shape, 0.5f, THREADS, out, workspace, bytes);
    if (status != LEVEL_OK) return fail("level_run", status);

    printf("%s:", level_target());
    for (int64_t k = 0; k < out_shape[0] * out_shape[1]; k++) printf(" %g", out[k]);
    printf("\n");
    free(workspace);
    free(out);
    return EXIT_SUCCESS;
}
