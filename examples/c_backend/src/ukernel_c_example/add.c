/* Saturating int16 addition, as a ufunc inner loop. Needs GCC or Clang. */
#include <stdint.h>

#if defined(__x86_64__)
#include <immintrin.h>
/* Only the loop is built for AVX2, so the module can be imported on any x86-64 CPU. */
#define TARGET __attribute__((target("avx2")))
#define LANES 16
#define LOAD(p) _mm256_loadu_si256((const __m256i *)(p))
#define STORE(p, v) _mm256_storeu_si256((__m256i *)(p), v)
#define ADD _mm256_adds_epi16
#elif defined(__aarch64__)
#include <arm_neon.h>
#define TARGET
#define LANES 8
#define LOAD vld1q_s16
#define STORE vst1q_s16
#define ADD vqaddq_s16
#else
#error "this example has kernels for x86-64 and AArch64 only"
#endif

/* The implementation selects contiguous(), so every step is the item size. */
TARGET void add_int16(char **args, const intptr_t *dims, const intptr_t *steps, void *data)
{
    const int16_t *a = (const int16_t *)args[0], *b = (const int16_t *)args[1];
    int16_t *out = (int16_t *)args[2];
    intptr_t i = 0, count = dims[0];
    (void)steps, (void)data;

    for (; i + LANES <= count; i += LANES)
        STORE(out + i, ADD(LOAD(a + i), LOAD(b + i)));
    for (; i < count; i++) {
        int32_t sum = a[i] + b[i];
        out[i] = (int16_t)(sum > INT16_MAX ? INT16_MAX : sum < INT16_MIN ? INT16_MIN : sum);
    }
}
