/* The product of a few rows with blocks of 2 or 4 bits, in 8-bit integers. `packed_rows` is the same product in floats.
 *
 * Each row is multiplied by a stack's scales, and rounded to whole multiples of a unit: 1 / 126 of the products' norm.
 * So a multiple fits 8 bits. Its sum over 128 codes is at most (126 * sqrt(128) + 128) * 15 = 23,303, which fits 16. */
#define folded_stack NAME(folded_stack)
#define fold_stack NAME(fold_stack)
#define find_units NAME(find_units)
#define round_stack NAME(round_stack)
#define multiply_stack NAME(multiply_stack)
#define multiply_roughly_as NAME(multiply_roughly_as)
#define multiply_roughly NAME(multiply_roughly)

#undef UNROLLED_IF_WIDE
#if WIDTH > 4
#define UNROLLED_IF_WIDE UNROLLED
#else
#define UNROLLED_IF_WIDE _Pragma("GCC unroll 1") /* with narrow vectors, one step is long enough */
#endif
#define EARLY_LINES 3 /* of a slab's upcoming codes: `fold_stack` fetches one, and `round_stack` two */

struct folded_stack {
    vec products[STACK][ROWS][SLAB / WIDTH];
    vec squares[ROWS], biases[ROWS];      /* each row's, yet to be summed over the lanes */
    int32_t pairs[STACK][ROWS][SLAB / 2]; /* pair k has the multiples for depths k and k + SLAB / 2 */
    float units[WIDTH], inverses[WIDTH];  /* number r is for row r */
};

/* Fill in the products, their squares, and the biases: the outputs if every code lay midway in its range. */
INLINE void fold_stack(const int rows, struct folded_stack *folded, const struct stack *stack, struct plan *plan) {
    const float middle = plan->middle_code;
    const i64 stride = plan->in_stride;
    vec squares[ROWS], biases[ROWS];
    /* From this start, no sum is subnormal, and products whose squares vanish still fit 8 bits. */
    UNROLLED for (int r = 0; r < ROWS; r++) squares[r] = splat(0x1p-120f), biases[r] = splat(0);
    for (i64 s = 0; s < stack->count; s++) {
        const struct slab slab = stack->slabs[s];
        const char *offsets = slab.scales + plan->scale_bytes;
        fetch_lines(&plan->upcoming_scales, 2), fetch_lines(&plan->upcoming_codes, 1);
        UNROLLED for (int v = 0; v < SLAB / WIDTH; v++) {
            const vec scale = load_scales(slab.scales, v * WIDTH), centre = load_scales(offsets, v * WIDTH) + middle * scale;
            UNROLLED for (int r = 0; r < rows; r++) {
                const vec x = pinned(load(slab.in + r * stride, v * WIDTH, WIDTH, FLOAT32)), product = x * scale;
                folded->products[s][r][v] = product;
                squares[r] = pinned(squares[r] + product * product);
                biases[r] = pinned(biases[r] + x * centre);
            }
        }
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
        folded->biases[r] = biases[r];
        folded->squares[r] = r < rows ? squares[r] + 0 * biases[r] : squares[r]; /* a NaN unless the bias is finite */
    }
}

INLINE vec find_units(struct folded_stack *folded) {
    const vec *squares = folded->squares;
    const vec units = vsqrt(four_totals(squares[0], squares[1], squares[2], squares[3])) * (1.f / 126);
    store(folded->units, units), store(folded->inverses, 1 / units);
    return units;
}

/* Fill in the pairs, and take from the biases what their products with the middle code will add. So rounding errs by a
 * code's distance from the middle, and not from zero. */
INLINE void round_stack(const int rows, struct folded_stack *folded, const struct stack *stack, struct plan *plan) {
    const int half = SLAB / 2 / WIDTH; /* of a slab, in vectors */
    hvec totals[ROWS];
    vec inverses[ROWS];
    UNROLLED for (int r = 0; r < rows; r++) totals[r] = (hvec){0}, inverses[r] = splat(folded->inverses[r]);
    const float *rounding = plan->rounding;
    for (i64 s = 0, count = stack->count; s < count; s++, rounding += SLAB) {
        fetch_lines(&plan->upcoming_codes, 2);
        UNROLLED for (int v = 0; v < half; v++) {
            const vec first_rounding = load(rounding, v * WIDTH, WIDTH, FLOAT32);
            const vec second_rounding = load(rounding, (half + v) * WIDTH, WIDTH, FLOAT32);
            UNROLLED for (int r = 0; r < rows; r++) {
                const vec first = folded->products[s][r][v] * inverses[r] + first_rounding;
                const vec second = folded->products[s][r][half + v] * inverses[r] + second_rounding;
                const ivec pairs = byte_pairs((ivec)first, (ivec)second);
                *(ivec *)(folded->pairs[s][r] + v * WIDTH) = pairs;
                totals[r] = add_byte_products(totals[r], (uhvec)both(0x01010101), pairs);
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        folded->biases[r] -= __builtin_convertvector((ivec)totals[r] >> 16, vec) * (plan->middle_code * folded->units[r]);
}

INLINE void multiply_stack(const int rows, const int bits, const struct folded_stack *folded, const struct stack *stack,
                           struct plan *plan) {
    const int per_byte = 8 / bits, parts = SLAB / (2 * WIDTH);
    const uint16_t mask = 0x101 * ((1 << bits) - 1);
    const i64 lanes = plan->lanes, half = SLAB / 2 / per_byte * lanes, stride = plan->out_stride;
    float biases[WIDTH];
    store(biases, four_totals(folded->biases[0], folded->biases[1], folded->biases[2], folded->biases[3]));
    const char *upcoming = plan->upcoming_codes;
    for (i64 lane = 0; lane < stack->lanes; lane += SLAB) {
        hvec sums[ROWS][SLAB / (2 * WIDTH)];
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int p = 0; p < parts; p++) sums[r][p] = (hvec){0};
        for (i64 s = 0; s < stack->count; s++) {
            const uint8_t *bytes = stack->slabs[s].codes + lane;
            UNROLLED_IF_WIDE for (int k = 0; k < SLAB / 2; k += per_byte, bytes += lanes) {
                if (k >= EARLY_LINES * per_byte) fetch_lines(&upcoming, 1);
                uhvec packed[SLAB / (2 * WIDTH)];
                UNROLLED for (int p = 0; p < parts; p++) packed[p] = interleaved(bytes, bytes + half, p);
                UNROLLED for (int i = 0; i < per_byte; i++) UNROLLED for (int r = 0; r < rows; r++) {
                    const ivec pair = both(folded->pairs[s][r][k + i]);
                    UNROLLED for (int p = 0; p < parts; p++)
                        sums[r][p] = add_byte_products(sums[r][p], packed[p] >> (i * bits) & mask, pair);
                }
            }
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            const float unit = folded->units[r], bias = biases[r];
            float *out = stack->out + r * stride + lane;
            UNROLLED for (int v = 0; v < SLAB / WIDTH; v++) add_to(out + v * WIDTH, widened(sums[r], v) * unit + bias);
        }
        if (lane) fetch_lines(&upcoming, stack->count * EARLY_LINES); /* the earlier steps ran once for all lanes */
    }
    plan->upcoming_codes = upcoming;
}

/* Each step runs over all stacks before the next begins, so that none waits for the latest unit. */
INLINE int multiply_roughly_as(const int rows, struct plan *plan) {
    struct folded_stack folded[plan->count];
    ivec fits = ~(ivec){0};
    for (i64 i = 0; i < plan->count; i++) fold_stack(rows, folded + i, plan->stacks + i, plan);
    for (i64 i = 0; i < plan->count; i++) fits &= find_units(folded + i) < plan->largest_unit;
    if (any(~fits)) return 0;
    for (i64 i = 0; i < plan->count; i++) round_stack(rows, folded + i, plan->stacks + i, plan);
    for (i64 i = 0; i < plan->count; i++) {
        if (plan->bits == 2) multiply_stack(rows, 2, folded + i, plan->stacks + i, plan);
        else multiply_stack(rows, 4, folded + i, plan->stacks + i, plan);
    }
    return 1;
}

/* Carry out a plan and return 1. If a unit is too large or a bias is not finite, add nothing and return 0. */
static __attribute__((noinline)) int multiply_roughly(i64 rows, struct plan *plan) {
    if (rows == 1) return multiply_roughly_as(1, plan);
    if (rows == 2) return multiply_roughly_as(2, plan);
    if (rows == 3) return multiply_roughly_as(3, plan);
    return multiply_roughly_as(ROWS, plan);
}
