/* One panel of a dense layer, in AVX2 or NEON. dense.py packs the weights and plans the calls. */
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
typedef __m256 vector;
#define LOAD _mm256_loadu_ps
#define STORE _mm256_storeu_ps
#define BROADCAST _mm256_set1_ps
#define MULTIPLY_ADD(a, b, sum) _mm256_fmadd_ps(a, b, sum)
#elif defined(__aarch64__)
#include <arm_neon.h>
#define TARGET
#define LANES 4
typedef float32x4_t vector;
#define LOAD vld1q_f32
#define STORE vst1q_f32
#define BROADCAST vdupq_n_f32
#define MULTIPLY_ADD(a, b, sum) vfmaq_f32(sum, a, b)
#else
#error "this example has kernels for x86-64 and AArch64 only"
#endif

#define PANEL 16 /* outputs in a panel, as in dense.py */
#define VECTORS (PANEL / LANES)
#define ROWS 4  /* rows of x in a tile, whose sums stay in registers */
#define RUN 256 /* uk.dense's error bound assumes that sums restart after this many terms */

static intptr_t min(intptr_t a, intptr_t b) { return a < b ? a : b; }

/* totals += x[:, first:stop] @ weights[first:stop] */
TARGET static void add_run(float totals[ROWS][PANEL], const float *x[ROWS], const float *weights,
                           intptr_t first, intptr_t stop)
{
    vector sums[ROWS][VECTORS] = {0};
    for (intptr_t k = first; k < stop; k++)
        for (int row = 0; row < ROWS; row++)
            for (int v = 0; v < VECTORS; v++) {
                vector column = LOAD(weights + k * PANEL + v * LANES);
                sums[row][v] = MULTIPLY_ADD(BROADCAST(x[row][k]), column, sums[row][v]);
            }
    for (int row = 0; row < ROWS; row++)
        for (int v = 0; v < VECTORS; v++)
            STORE(totals[row] + v * LANES, LOAD(totals[row] + v * LANES) + sums[row][v]);
}

/* args: x, the panel, and the panel's first column of out. dims: the rows, the depth, and how
 * many of the panel's columns exist. steps: the bytes from one row of x to the next, and of out. */
void dense_panel(char **args, const intptr_t *dims, const intptr_t *steps, void *data)
{
    const float *bias = (const float *)args[1], *weights = bias + PANEL;
    intptr_t rows = dims[0], depth = dims[1], columns = dims[2];
    (void)data;

    for (intptr_t top = 0; top < rows; top += ROWS) {
        const float *x[ROWS];
        float totals[ROWS][PANEL];
        for (int row = 0; row < ROWS; row++) {
            /* A short tile repeats the last row, so that it never reads past x. */
            x[row] = (const float *)(args[0] + min(top + row, rows - 1) * steps[0]);
            memcpy(totals[row], bias, sizeof totals[row]);
        }
        for (intptr_t k = 0; k < depth; k += RUN)
            add_run(totals, x, weights, k, min(k + RUN, depth));
        for (int row = 0; row < min(ROWS, rows - top); row++)
            memcpy(args[2] + (top + row) * steps[1], totals[row], columns * sizeof(float));
    }
}
