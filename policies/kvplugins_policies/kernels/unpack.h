/* Reads a block of `calibrated`: its header, and its levels as 16-bit integers.
 *
 * A lane holds two tokens that are WIDTH apart, so a vector holds 2 * WIDTH that follow each other. */
#define STRIP (4 * WIDTH) /* tokens that are unpacked at once */
#define magnitude_of NAME(magnitude_of)
#define read_block NAME(read_block)
#define history NAME(history)
#define next_levels NAME(next_levels)

INLINE vec magnitude_of(ivec notches) {
    const vec octaves = (vec)((127 - (notches >> 2)) << 23);
    return octaves * choose((notches & 1) != 0, splat(0.840896415f), splat(1)) * choose((notches & 2) != 0, splat(0.707106781f), splat(1));
}

INLINE void read_block(struct workspace *w, const struct source *from, const struct coder *coder, i64 head, i64 dim) {
    struct block *block = &w->block;
    const uint16_t *header = (const uint16_t *)from->scales[0];
    const float *usual = coder->mean + head * dim;
    const float share = from_bfloat16(header[dim]), top = from_bfloat16(header[dim + 1]);
    for (i64 c = 0; c < dim; c += WIDTH) {
        __builtin_prefetch(header + dim + 2 + c);
        const ivec fields = (ivec)load(header, c, dim - c, BFLOAT16) >> 16, notches = fields >> 9 & 63;
        const vec own = (vec)(((ivec)magnitude_of(notches) | (fields & INT32_MIN)) & (notches != 63));
        store(block->means + c, share * load(usual, c, dim - c, FLOAT32) + top * own);
        store(w->sums + c, top * magnitude_of(fields >> 3 & 63));
    }
    /* A header from a file may ask for more bits than the block has. Those read its last byte again. */
    const i64 bytes = coder->bytes[head];
    const float *scales = w->sums;
    struct coded *next = block->coded;
    i64 offset = 0;
    for (i64 c = 0; c < dim; c++) {
        const int width = header[c] & 7;
        next->coordinate = c, next->offset = least(offset, 8 * bytes - 1), next->width = width, next->scale = scales[c];
        next += width > 0, offset += width;
    }
    *next = (struct coded){0};
    block->count = next - block->coded;

    /* Each byte of each token with the next one above it, all shifted up by one bit: a code lies within one of these. */
    const uint8_t *codes = (const uint8_t *)from->data[0];
    for (i64 t = 0; t < BLOCK; t += 2 * WIDTH) {
        uhvec above = {0};
        for (i64 row = bytes - 1; row >= 0; row--) {
            const uint8_t *own = codes + row * BLOCK + t;
            __builtin_prefetch(own + bytes * BLOCK);
            const uhvec byte = (uhvec)(load_bytes(own, WIDTH) << 1 | load_bytes(own + WIDTH, WIDTH) << 17);
            ((uhvec *)w->windows)[(row * BLOCK + t) / (2 * WIDTH)] = byte | above << 8;
            above = byte;
        }
    }
}

/* The low bits of the two latest codes of some tokens, each times two. */
struct history { uhvec last, before_last; };

/* The levels of the next coded coordinate, for the 2 * WIDTH tokens from `token` on. */
INLINE ivec next_levels(const struct workspace *w, const struct coded *coded, i64 token, struct history *history) {
    const struct curve *curve = curves + coded->width;
    const uint32_t offset = coded->offset;
    const ivec window = ((const ivec *)w->windows)[(offset / 8 * BLOCK + token) / (2 * WIDTH)];
    const uhvec twice = (uhvec)(shift_right(window, both(offset % 8)) & both(curve->mask));
    const uhvec index = (twice ^ history->before_last) | history->last >> 1;
    *history = (struct history){twice & 2, history->last};
    const ivec u = (ivec)(index * (uhvec)both(curve->step) + (uhvec)both(curve->start));
    const hvec slope = (hvec)both(curve->linear) + (hvec)fraction_product(fraction_product(u, u), both(curve->cubic));
    return fraction_product(u, (ivec)slope);
}
