/* Products of bytes, summed in 16 bits. An instruction does four times as many of them as it does of floats'. */
#define byte_pairs NAME(byte_pairs)
#define interleaved NAME(interleaved)
#define add_byte_products NAME(add_byte_products)
#define widened NAME(widened)

/* Each lane gets the second lowest bytes of `first` and `second`, side by side, in both of its halves. */
INLINE ivec byte_pairs(ivec first, ivec second) {
#if WIDTH == 8
    const __m256i halves = _mm256_blend_epi16((__m256i)first, (__m256i)((uvec)second << 16), 0xaa);
    const ivec odd_bytes = 0x03010301 + 0x04040404 * (ivec){0, 1, 2, 3, 0, 1, 2, 3};
    return (ivec)_mm256_shuffle_epi8(halves, (__m256i)odd_bytes);
#else
    const uvec pairs = ((uvec)first >> 8 & 0xff) | ((uvec)second & 0xff00);
    return (ivec)(pairs | pairs << 16);
#endif
}

/* Two rows of SLAB bytes make SLAB / (2 * WIDTH) vectors, with a byte of each row in every 16 bits. This is one of them. */
INLINE uhvec interleaved(const uint8_t *first, const uint8_t *second, const int part) {
#if WIDTH == 16
    const uhvec low = (uhvec)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const void *)first));
    const uhvec high = (uhvec)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const void *)second));
    return low | high << 8;
#elif WIDTH == 8 /* these work within each half of a register, which `widened` makes up for */
    const __m256i low = _mm256_loadu_si256((const void *)first), high = _mm256_loadu_si256((const void *)second);
    return (uhvec)(part ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high));
#else
    typedef uint8_t eight_bytes __attribute__((vector_size(8)));
    eight_bytes low, high;
    memcpy(&low, first + 8 * part, 8), memcpy(&high, second + 8 * part, 8);
    return __builtin_convertvector(low, uhvec) | __builtin_convertvector(high, uhvec) << 8;
#endif
}

/* Every 16 bits of `sums` gain two products, of an unsigned byte of `codes` and a signed one of `factors`. */
INLINE hvec add_byte_products(hvec sums, uhvec codes, ivec factors) {
#if WIDTH == 16
    return (hvec)pinned((vec)(sums + (hvec)_mm512_maddubs_epi16((__m512i)codes, (__m512i)factors)));
#elif WIDTH == 8
    return (hvec)pinned((vec)(sums + (hvec)_mm256_maddubs_epi16((__m256i)codes, (__m256i)factors)));
#else
    const hvec low = (hvec)((uhvec)factors << 8) >> 8, high = (hvec)factors >> 8;
    return sums + (hvec)(codes & 0xff) * low + (hvec)(codes >> 8) * high;
#endif
}

/* Of sums in the order that `interleaved` gives, those for bytes `index * WIDTH` to `(index + 1) * WIDTH` of the rows. */
INLINE vec widened(const hvec *sums, const int index) {
#if WIDTH == 8
    const __m256i both_halves = (__m256i)sums[index % 2];
    const __m128i half = index / 2 ? _mm256_extracti128_si256(both_halves, 1) : _mm256_castsi256_si128(both_halves);
    return __builtin_convertvector((ivec)_mm256_cvtepi16_epi32(half), vec);
#else
    typedef int16_t half_vector __attribute__((vector_size(2 * WIDTH)));
    const union { hvec whole; half_vector halves[2]; } split = {sums[index / 2]};
    return __builtin_convertvector(__builtin_convertvector(split.halves[index % 2], ivec), vec);
#endif
}
