/* Cuts the blocks of a tile into what `rough.h` multiplies, in every instruction set.
 *
 * A slab is SLAB depths of one group of a block's lanes. A stack is a few slabs that add to the same outputs: the
 * channels of one block of keys, or the tokens of one group of the values' channels. */
#define SLAB 32        /* depths in a slab, and lanes that are multiplied at a time */
#define STACK 4        /* the most slabs in a stack */
#define MOST_STACKS 20 /* in a tile, which is enough for heads of 640 */

struct slab {
    const float *in; /* the SLAB numbers of the first row */
    const char *scales;
    const uint8_t *codes;
};

struct stack {
    struct slab slabs[STACK];
    i64 count, lanes;
    float *out;
};

/* The product of a few rows with a tile's keys or values. */
struct plan {
    i64 bits, lanes, scale_bytes; /* of a block, whose offsets come after its scales */
    i64 in_stride, out_stride;
    float middle_code, largest_unit;
    const float *rounding;
    const char *upcoming_codes, *upcoming_scales; /* the next cache lines to prefetch */
    i64 count;
    struct stack stacks[MOST_STACKS];
};

/* What is added to the numbers of a stack to round them. BYTE_FLOOR leaves a float's floor in its second lowest byte.
 * Queries round to the nearest. That would drop every small weight, so weights round up as often as their size says:
 * they get fractions that are spread evenly over any run of tokens. */
#define BYTE_FLOOR 0x1.8p15f
#define ONE_HALF(k) (BYTE_FLOOR + 0.5f)
#define SPREAD(k) (BYTE_FLOOR + ((k) * 79 % 128 + 0.5f) / 128)
#define FOR_4(f, k) f(k), f(k + 1), f(k + 2), f(k + 3)
#define FOR_16(f, k) FOR_4(f, k), FOR_4(f, k + 4), FOR_4(f, k + 8), FOR_4(f, k + 12)
#define FOR_64(f, k) FOR_16(f, k), FOR_16(f, k + 16), FOR_16(f, k + 32), FOR_16(f, k + 48)
static const float to_nearest[STACK * SLAB] __attribute__((aligned(64))) = {FOR_64(ONE_HALF, 0), FOR_64(ONE_HALF, 64)};
static const float without_bias[STACK * SLAB] __attribute__((aligned(64))) = {FOR_64(SPREAD, 0), FOR_64(SPREAD, 64)};

/* Whether the blocks of keys or values are whole slabs of few enough bits, and a tile has few enough stacks. */
INLINE int has_slabs(const struct call *c, const struct side *side) {
    if (c->transform || side->bits > 4 || side->dim % SLAB || c->group % SLAB) return 0;
    const i64 blocks = most(TILE / c->group, 1), stack_depth = STACK * SLAB;
    if (side == &c->keys) return blocks * pieces(side->dim, stack_depth) <= MOST_STACKS;
    return pieces(side->dim, c->group) * pieces(blocks * c->group, stack_depth) <= MOST_STACKS;
}

/* Plan `out += in * blocks`. Block `i` takes no part if bit `i` of `left_out` is set. */
INLINE void plan_stacks(struct plan *plan, const struct call *c, const int is_keys, struct matrix out, struct matrix in,
                        const struct source *from, int left_out) {
    const i64 group = c->group, bits = is_keys ? c->keys.bits : c->values.bits, levels = (1 << bits) - 1;
    const i64 depth = is_keys ? c->keys.dim : group, lanes = is_keys ? group : c->values.dim;
    const i64 groups = is_keys ? 1 : pieces(lanes, group), slab_bytes = SLAB * bits / 8 * lanes;
    plan->bits = bits, plan->lanes = lanes, plan->scale_bytes = 2 * groups * depth;
    plan->in_stride = in.stride, plan->out_stride = out.stride;
    plan->middle_code = levels / 2.f;
    plan->largest_unit = is_keys ? 0.5f / levels : INFINITY; /* scores that err by over 0.4 might hide a loud block */
    plan->rounding = is_keys ? to_nearest : without_bias;
    /* The blocks of the next tile most likely follow these. */
    plan->upcoming_codes = from->data[0] + from->count * depth / SLAB * slab_bytes;
    plan->upcoming_scales = from->scales[0] + from->count * 2 * plan->scale_bytes;

    struct stack *stack = NULL, *unused = plan->stacks;
    for (i64 g = 0; g < groups; g++) {
        i64 filled = STACK;
        for (i64 i = 0; i < from->count; i++) {
            if (left_out >> i & 1) continue;
            if (is_keys) filled = STACK; /* each block has scores of its own */
            struct slab slab = {
                .in = in.data + (is_keys ? 0 : i * group),
                .scales = from->scales[i] + 2 * g * depth,
                .codes = (const uint8_t *)from->data[i] + g * group,
            };
            for (i64 k = 0; k < depth; k += SLAB, slab.in += SLAB, slab.scales += 2 * SLAB, slab.codes += slab_bytes) {
                if (filled == STACK) {
                    stack = unused++, filled = 0;
                    stack->lanes = least(group, lanes - g * group), stack->out = out.data + (is_keys ? i : g) * group;
                }
                stack->slabs[filled] = slab, stack->count = ++filled;
            }
        }
    }
    plan->count = unused - plan->stacks;
}

/* Every step of a product prefetches a few lines, in order: memory serves a steady flow faster than bursts. */
INLINE void fetch_lines(const char **upcoming, const int lines) {
    for (int i = 0; i < lines; i++) __builtin_prefetch(*upcoming + 64 * i);
    *upcoming += 64 * lines;
}
