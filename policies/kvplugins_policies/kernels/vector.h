/* Vectors of WIDTH floats, in the vector extensions of GCC and Clang. Intrinsics stand in where those compile badly. */
#define vec NAME(vec)
#define ivec NAME(ivec)
#define uvec NAME(uvec)
#define vsqrt NAME(vsqrt)
#define pinned NAME(pinned)
#define load_scales NAME(load_scales)
#define every_other NAME(every_other)
#define branch NAME(branch)
#define max_tree NAME(max_tree)
#define shift_right NAME(shift_right)
#define four_totals NAME(four_totals)
#define splat NAME(splat)
#define choose NAME(choose)
#define vmax NAME(vmax)
#define vmin NAME(vmin)
#define load NAME(load)
#define load_bytes NAME(load_bytes)
#define store NAME(store)
#define add_to NAME(add_to)
#define first_lanes NAME(first_lanes)
#define fold NAME(fold)
#define fold_tree NAME(fold_tree)
#define total NAME(total)
#define largest_lane NAME(largest_lane)
#define any NAME(any)
#define split_exp NAME(split_exp)
#define vexp NAME(vexp)
#define rough_exp NAME(rough_exp)
#define vtanh NAME(vtanh)

typedef float vec __attribute__((vector_size(4 * WIDTH)));
typedef int32_t ivec __attribute__((vector_size(4 * WIDTH)));
typedef uint32_t uvec __attribute__((vector_size(4 * WIDTH)));

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec which, vec yes, vec no) { return (vec)((which & (ivec)yes) | (~which & (ivec)no)); }
/* If either is a NaN, both give `b`. */
#if WIDTH == 16
INLINE vec vmax(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm512_min_ps(a, b); }
#elif WIDTH == 8
INLINE vec vmax(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm256_min_ps(a, b); }
#else
INLINE vec vmax(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec vmin(vec a, vec b) { return choose(a < b, a, b); }
#endif

INLINE vec vsqrt(vec x) {
#if WIDTH == 16
    return _mm512_sqrt_ps(x);
#elif WIDTH == 8
    return _mm256_sqrt_ps(x);
#else
    return (vec){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
#endif
}

/* `x`, computed at this point. GCC puts off the steps of an unrolled sum, and so runs out of registers. */
INLINE vec pinned(vec x) {
#if WIDTH > 4 && !defined(__clang__)
    __asm__("" : "+v"(x));
#endif
    return x;
}

INLINE void store(float *to, vec x) { memcpy(to, &x, sizeof x); }

/* Numbers `index` to `index + count` of an array in `format`, then zeros. Reads nothing past them. */
INLINE vec load(const void *array, i64 index, i64 count, i64 format) {
    const i64 size = format == FLOAT32 ? 4 : 2;
    const char *from = (const char *)array + index * size;
    char partial[4 * WIDTH] __attribute__((aligned(4 * WIDTH)));
    if (__builtin_expect(count < WIDTH, 0)) from = copy_partly(partial, sizeof partial, from, count * size);
    vec x;
    if (format == FLOAT32) return memcpy(&x, from, sizeof x), x;
#if WIDTH == 16
    const __m256i raw = _mm256_loadu_si256((const void *)from);
    return format == FLOAT16 ? (vec)_mm512_cvtph_ps(raw) : (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(raw), 16);
#elif WIDTH == 8
    const __m128i raw = _mm_loadu_si128((const void *)from);
    return format == FLOAT16 ? (vec)_mm256_cvtph_ps(raw) : (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(raw), 16);
#else
    typedef uint32_t words __attribute__((vector_size(16)));
    uint16_t raw[4];
    memcpy(raw, from, sizeof raw);
    const words bits = {raw[0], raw[1], raw[2], raw[3]};
    if (format == BFLOAT16) return (vec)(bits << 16);
    const words magnitude = (words)((vec)((bits & 0x7fff) << 13) * 0x1p112f); /* moves the exponent's bias */
    return (vec)(magnitude | (bits & 0x8000) << 16 | ((words)((bits & 0x7c00) == 0x7c00) & 0x7f800000));
#endif
}

/* A whole vector of bfloat16, in one instruction less than `load` and one register more. */
INLINE vec load_scales(const char *array, i64 index) {
#if WIDTH == 8
    const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(array + 2 * index)));
    return (vec)_mm256_shuffle_epi8(twice, (__m256i)(0x01008080 + 0x02020000 * (ivec){0, 1, 2, 3, 4, 5, 6, 7}));
#else
    return load(array, index, WIDTH, BFLOAT16);
#endif
}

INLINE void add_to(float *to, vec x) { store(to, load(to, 0, WIDTH, FLOAT32) + x); }

INLINE ivec first_lanes(i64 count) {
    static const float lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(lanes, 0, WIDTH, FLOAT32) < (float)count;
}

INLINE ivec load_bytes(const uint8_t *from, i64 count) {
    uint8_t partial[WIDTH];
    if (__builtin_expect(count < WIDTH, 0)) from = copy_partly(partial, sizeof partial, from, count);
#if WIDTH == 16
    return (ivec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
#elif WIDTH == 8
    return (ivec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
#else
    return (ivec){from[0], from[1], from[2], from[3]};
#endif
}

/* The even lanes of `a`, then those of `b`; or the odd ones. */
INLINE vec every_other(vec a, vec b, const int is_odd) {
#undef EVERY_OTHER
#if WIDTH == 16
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14, \
                       i + 16, i + 18, i + 20, i + 22, i + 24, i + 26, i + 28, i + 30
#elif WIDTH == 8
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14
#else
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6
#endif
#if defined(__clang__)
    return is_odd ? __builtin_shufflevector(a, b, EVERY_OTHER(1)) : __builtin_shufflevector(a, b, EVERY_OTHER(0));
#else
    return is_odd ? __builtin_shuffle(a, b, (ivec){EVERY_OTHER(1)}) : __builtin_shuffle(a, b, (ivec){EVERY_OTHER(0)});
#endif
}

/* The sums of neighbouring lanes of `a`, then those of `b`. */
INLINE vec fold(vec a, vec b) { return every_other(a, b, 0) + every_other(a, b, 1); }

/* One of the two vectors that `fold_tree` adds. */
INLINE vec branch(vec a, vec b, int is_root, const int is_second) {
#if WIDTH == 8 /* shuffles across the halves of a register are slow, and only the root needs them */
    if (is_root) return is_second ? _mm256_permute2f128_ps(a, b, 0x31) : _mm256_permute2f128_ps(a, b, 0x20);
    return is_second ? _mm256_shuffle_ps(a, b, 0xdd) : _mm256_shuffle_ps(a, b, 0x88);
#else
    return every_other(a, b, is_second);
#endif
}

/* One level of a tree of folds that takes WIDTH vectors to one, whose lane i is the total of vector i. */
INLINE vec fold_tree(vec a, vec b, int is_root) { return branch(a, b, is_root, 0) + branch(a, b, is_root, 1); }
/* The same for the largest lane of vector i. */
INLINE vec max_tree(vec a, vec b, int is_root) { return vmax(branch(a, b, is_root, 0), branch(a, b, is_root, 1)); }

INLINE float total(vec x) {
    for (int lanes = WIDTH; lanes > 1; lanes /= 2) x = fold_tree(x, x, lanes == 2);
    return x[0];
}

INLINE float largest_lane(vec x) {
    for (int lanes = WIDTH; lanes > 1; lanes /= 2) x = max_tree(x, x, lanes == 2);
    return x[0];
}

/* The totals of four vectors, in the first four lanes. */
INLINE vec four_totals(vec a, vec b, vec c, vec d) {
    vec x = fold_tree(fold_tree(a, b, 0), fold_tree(c, d, 0), 0);
    for (int lanes = WIDTH / 4; lanes > 1; lanes /= 2) x = fold_tree(x, x, lanes == 2);
    return x;
}

/* All lanes of `by` are equal. The wider sets shift fastest by a vector, and SSE2 only by a number. */
INLINE ivec shift_right(ivec x, ivec by) {
#if WIDTH == 16
    return (ivec)_mm512_srlv_epi32((__m512i)x, (__m512i)by);
#elif WIDTH == 8
    return (ivec)_mm256_srlv_epi32((__m256i)x, (__m256i)by);
#else
    return x >> by[0];
#endif
}

INLINE int any(ivec which) {
#if WIDTH == 8
    return !_mm256_testz_si256((__m256i)which, (__m256i)which);
#else
    int found = 0;
    UNROLLED for (int i = 0; i < WIDTH; i++) found |= which[i];
    return found;
#endif
}

/* Writes e to the x as `power * e to the rest`, with a power of two and a rest of at most 0.35. For -80 <= x <= 0. */
INLINE vec split_exp(vec x, vec *rest) {
    const vec shifted = x * 1.44269504f + 0x1.8p23f; /* leaves the nearest integer in the low bits */
    const vec n = shifted - 0x1.8p23f;
    *rest = x - n * 0.693359375f + n * 2.12194440e-4f;
    return (vec)((((ivec)shifted + 127) & 0xff) << 23);
}

/* e to the x, for x <= 0: a power of two times a Taylor polynomial. Zero where it would be subnormal. */
INLINE vec vexp(vec x) {
    vec r;
    const vec power = split_exp(x, &r);
    const vec series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return choose(x < -80.f, splat(0), series * power);
}

/* `vexp` to within 1e-4 of itself, by a polynomial of the third degree for a fraction's power of two. */
INLINE vec rough_exp(vec x) {
    const float shift = 0x1.8p23f + 127; /* leaves the nearest integer in the low bits, as a float's exponent */
    const vec shifted = x * 1.44269504f + shift, r = x * 1.44269504f - (shifted - shift);
    const vec series = 0.99992807f + r * (0.69326099f + r * (0.24261112f + r * 0.05517162f));
    return (vec)(~(x < -80.f) & (ivec)(series * (vec)((uvec)shifted << 23)));
}

/* tanh |x| = -m / (2 + m), where m = exp(-2 |x|) - 1. The series leaves out its leading 1, so small x lose no digits. */
INLINE vec vtanh(vec x) {
    const ivec sign = (ivec)x & INT32_MIN;
    const vec magnitude = vmin(splat(10), (vec)((ivec)x ^ sign)); /* in this order, a NaN stays */
    vec r;
    const vec power = split_exp(-2 * magnitude, &r);
    const vec higher = 1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)))));
    const vec m = power * (r + r * r * higher) + (power - 1);
    return (vec)((ivec)(m / (-2 - m)) ^ sign);
}
