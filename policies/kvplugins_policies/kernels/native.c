/* Fused decode attention and quantization, behind a plain C ABI. `layout.py` has the layout and checks all sizes.
 *
 * Each algorithm is written once on vectors of WIDTH floats. This file includes itself once per instruction set. */
#ifndef WIDTH

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "abi.h"
#include "system.h"

#define INLINE static inline __attribute__((always_inline))
#ifndef UNROLLED /* sanitizer builds turn it off, to compile quickly */
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define TWICE_UNROLLED _Pragma("GCC unroll 2")
#define JOIN_(name, width) name##_##width
#define JOIN(name, width) JOIN_(name, width)
#define NAME(name) JOIN(name, WIDTH)

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 pieces(i64 total, i64 size) { return (total + size - 1) / size; }
INLINE const char *at(const struct span *s, i64 row, i64 head, i64 index) {
    return (const char *)(intptr_t)(s->address + row * s->row + head * s->head + index * s->step);
}

/* Only ragged sizes need this. It stays out of line, so that it does not weigh on the loops. */
static __attribute__((noinline, cold)) const void *copy_partly(void *to, size_t size, const void *from, size_t used) {
    return memcpy(memset(to, 0, size), from, used);
}

struct loop { int (*work)(const void *job, i64 index); const void *job; i64 count, next; int failed; };

static void take_turns(void *shared) {
    struct loop *loop = shared;
    for (i64 index; (index = __atomic_fetch_add(&loop->next, 1, __ATOMIC_RELAXED)) < loop->count;)
        if (loop->work(loop->job, index)) __atomic_store_n(&loop->failed, 1, __ATOMIC_RELAXED);
}

/* Does the work for each index below `count`, on several threads if it is `large`. Returns whether any of it failed. */
static int for_each(struct pool pool, int large, struct loop loop) {
    if (large && pool.threads > 1) on_each_thread(pool, take_turns, &loop);
    else take_turns(&loop);
    return loop.failed;
}

#include "task.h"

#include "block.h"
#include "stacks.h"

#define WIDTH 4
#include "native.c"
#undef WIDTH

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

BEGIN_TARGET("avx2,fma,f16c")
#define WIDTH 8
#include "native.c"
#undef WIDTH
END_TARGET

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#define WIDTH 16
#include "native.c"
#undef WIDTH
END_TARGET

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* Asks the processor itself. In the build for Windows, __builtin_cpu_supports is a stub that always says no. */
EXPORTED int kv_best_level(void) {
    const unsigned avx_registers = 0x06, avx512_registers = 0xe6;
    unsigned basic, extended, saved, a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &basic, &d) || !has_all(basic, bit_OSXSAVE | bit_FMA | bit_F16C)) return 0;
    if (!__get_cpuid_count(7, 0, &a, &extended, &c, &d)) return 0;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0)); /* the registers that the system saves for a thread */
    if (!has_all(extended, bit_AVX2) || !has_all(saved, avx_registers)) return 0;
    const unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
    return has_all(extended, avx512) && has_all(saved, avx512_registers) ? 2 : 1;
}
#define FOR_LEVEL(level, name) ((level) == 2 ? name##_16 : (level) == 1 ? name##_8 : name##_4)
#else
EXPORTED int kv_best_level(void) { return 0; }
#define FOR_LEVEL(level, name) name##_4
#endif

EXPORTED int kv_call_size(void) { return sizeof(struct call) + sizeof(struct segment); }
EXPORTED int kv_attend(const struct call *call, int level) { return FOR_LEVEL(level, attend)(call); }
EXPORTED void kv_quantize(const struct quantization *job, int level) { FOR_LEVEL(level, quantize)(job); }
EXPORTED int kv_fit(const struct fitting *job, int level) { return FOR_LEVEL(level, fit)(job); }

#else
#include "vector.h"

#include "halves.h"
#include "multiply.h"
#include "quantize.h"
#include "trellis.h"
#include "unpack.h"

#include "bytes.h"
#include "fitting.h"
#include "transform.h"

#include "rough.h"
#include "softmax.h"

#include "faint.h"

#include "tile.h"

#include "attend.h"
#endif
