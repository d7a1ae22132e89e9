/* Vectors of 2 * WIDTH 16-bit integers. An instruction does twice as many of their products as it does of floats'. */
#define hvec NAME(hvec)
#define uhvec NAME(uhvec)
#define both NAME(both)
#define paired NAME(paired)
#define rounded NAME(rounded)
#define fraction_product NAME(fraction_product)
#define pair_products NAME(pair_products)

typedef int16_t hvec __attribute__((vector_size(4 * WIDTH)));
typedef uint16_t uhvec __attribute__((vector_size(4 * WIDTH)));

/* Every lane has the same pair. */
INLINE ivec both(uint32_t pair) { return (ivec)(pair - (uvec){0}); }

/* The low halves of the lanes of `low` and `high`, side by side. */
INLINE ivec paired(ivec low, ivec high) { return (ivec)(((uvec)low & 0xffff) | (uvec)high << 16); }

/* The low halves get the nearest integers. */
INLINE ivec rounded(vec x) { return (ivec)(x + 0x1.8p23f); }

/* a * b / 2**15, rounded. */
INLINE ivec fraction_product(ivec a, ivec b) {
#if WIDTH == 16
    return (ivec)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b);
#elif WIDTH == 8
    return (ivec)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b);
#else
    const ivec low = ((ivec)((uvec)a << 16) >> 16) * ((ivec)((uvec)b << 16) >> 16), high = (a >> 16) * (b >> 16);
    return paired((low + 0x4000) >> 15, (high + 0x4000) >> 15);
#endif
}

/* In each lane, the product of the low halves plus that of the high ones. */
INLINE ivec pair_products(ivec a, ivec b) {
#if WIDTH == 16
    return (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif WIDTH == 8
    return (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
    return ((ivec)((uvec)a << 16) >> 16) * ((ivec)((uvec)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}
