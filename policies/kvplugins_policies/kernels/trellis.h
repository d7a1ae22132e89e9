/* `trellis.search`, on WIDTH tokens at a time. */
#define level_of NAME(level_of)
#define nearest_index NAME(nearest_index)
#define search_block NAME(search_block)

INLINE vec level_of(vec t, float scale) { return t * (scale * (4.f / 7) + scale * (3.f / 7) * (t * t)); }

/* The index that is nearest to `place` among those with this remainder of 4. */
INLINE vec nearest_index(vec place, vec remainder, float middle) {
    return code_for((place - remainder) * 0.25f, (middle - 1.5f) / 2) * 4 + remainder;
}

/* It also sets `products`: that of each row of the input with its levels. Returns whether it failed. */
static int search_block(uint8_t *codes, float *products, const float *input, const float *scales, const int32_t *widths,
                        i64 dim, i64 bytes) {
    float *memory = zeroed((3 * dim + bytes + 1) * WIDTH);
    if (!memory) return 1;
    vec *places = (vec *)memory, *matches = places + dim;
    ivec *came_from_high = (ivec *)(matches + dim), *packed = came_from_high + dim;

    for (i64 token = 0; token < BLOCK; token += WIDTH) {
        vec costs[4] = {{0}, splat(INFINITY), splat(INFINITY), splat(INFINITY)};
        i64 offset = 0;
        for (i64 c = 0; c < dim; c++) {
            if (!widths[c]) continue;
            offset += widths[c];
            const float middle = (1 << widths[c]) - 0.5f, scale = scales[c];
            const vec x = load(input, c * BLOCK + token, WIDTH, FLOAT32), y = clamp(x * (1 / scale), -1, 1);
            vec t = 7 * y / (4 + 3 * vmax(y, -y)), errors[4], next[4];
            UNROLLED for (int round = 0; round < 2; round++) t -= (level_of(t, 1) - y) / (4.f / 7 + 9.f / 7 * t * t);
            places[c] = (t + 1) * middle;
            UNROLLED for (int r = 0; r < 4; r++) {
                const vec error = level_of(nearest_index(places[c], splat(r), middle) * (1 / middle) - 1, scale) - x;
                errors[r] = error * error;
            }
            came_from_high[c] = (ivec){0};
            UNROLLED for (int state = 0; state < 4; state++) {
                const int remainder = (state & 1) << 1 | state >> 1;
                const vec low = costs[state >> 1] + errors[remainder], high = costs[2 + (state >> 1)] + errors[remainder ^ 2];
                came_from_high[c] |= (high < low) & 1 << state;
                next[state] = vmin(high, low);
            }
            memcpy(costs, next, sizeof costs);
        }

        ivec state = {0};
        UNROLLED for (int other = 1; other < 4; other++) {
            const ivec is_better = costs[other] < costs[0];
            state = (is_better & other) | (~is_better & state), costs[0] = vmin(costs[other], costs[0]);
        }
        memset(packed, 0, (bytes + 1) * sizeof *packed);
        for (i64 c = dim - 1; c >= 0; c--) {
            if (!widths[c]) continue;
            offset -= widths[c];
            const float middle = (1 << widths[c]) - 0.5f;
            const ivec high = came_from_high[c] >> state & 1, remainder = ((state ^ high) & 1) << 1 | state >> 1;
            const vec index = nearest_index(places[c], __builtin_convertvector(remainder, vec), middle);
            const ivec code = (__builtin_convertvector(index, ivec) >> 1 ^ high) << (int)(offset % 8);
            packed[offset / 8] |= code & 0xff, packed[offset / 8 + 1] |= code >> 8;
            matches[c] += level_of(index * (1 / middle) - 1, 1) * load(input, c * BLOCK + token, WIDTH, FLOAT32);
            state = state >> 1 | high << 1;
        }
        for (i64 row = 0; row < bytes; row++)
            for (int lane = 0; lane < WIDTH; lane++) codes[row * BLOCK + token + lane] = packed[row][lane];
    }
    for (i64 c = 0; c < dim; c++) products[c] = total(matches[c]);
    free_aligned(memory);
    return 0;
}
