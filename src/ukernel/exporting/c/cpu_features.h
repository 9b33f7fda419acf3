/* For each feature that a built-in target needs, whether the CPU has it and the OS allows it. */
#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };

static int cpuid_bit(unsigned leaf, unsigned subleaf, int word, int bit) {
    unsigned r[4];
    return __get_cpuid_count(leaf, subleaf, r, r + 1, r + 2, r + 3) && r[word] >> bit & 1;
}

static int os_saves(unsigned state) {
    unsigned low, high;
    if (!cpuid_bit(1, 0, ECX, 27) || !cpuid_bit(1, 0, ECX, 28)) return 0; /* OSXSAVE and AVX */
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & state) == state;
}

#define HAS_fma (os_saves(YMM_STATE) && cpuid_bit(1, 0, ECX, 12))
#define HAS_f16c (os_saves(YMM_STATE) && cpuid_bit(1, 0, ECX, 29))
#define HAS_avx2 (os_saves(YMM_STATE) && cpuid_bit(7, 0, EBX, 5))
#define HAS_avxvnni (HAS_avx2 && cpuid_bit(7, 1, EAX, 4))
#define HAS_avx512f \
    (os_saves(ZMM_STATE) && cpuid_bit(7, 0, EBX, 16) && HAS_avx2 && HAS_fma && HAS_f16c)
#define HAS_avx512dq cpuid_bit(7, 0, EBX, 17)
#define HAS_avx512bw cpuid_bit(7, 0, EBX, 30)
#define HAS_avx512vl cpuid_bit(7, 0, EBX, 31)
#define HAS_avx512vbmi cpuid_bit(7, 0, ECX, 1)
#define HAS_avx512vnni cpuid_bit(7, 0, ECX, 11)

#elif defined(__aarch64__)
#include <sys/auxv.h>

#define HAS_neon (getauxval(AT_HWCAP) >> 1 & 1)
#define HAS_fp16 (getauxval(AT_HWCAP) >> 10 & 1)
#define HAS_dotprod (getauxval(AT_HWCAP) >> 20 & 1)
#define HAS_i8mm (getauxval(AT_HWCAP2) >> 13 & 1)
#endif
