/* `reference.quantize`, on WIDTH depths at a time. The input is float32 [blocks, lanes, depth]; the codes start as zeros. */
#define clamp NAME(clamp)
#define code_for NAME(code_for)
#define quantize_block NAME(quantize_block)

INLINE vec clamp(vec x, float low, float high) { return vmin(vmax(x, splat(low)), splat(high)); }
/* The nearest code; 0 for a NaN. */
INLINE vec code_for(vec x, float levels) { return clamp(x, 0, levels) + 0x1.8p23f - 0x1.8p23f; }

static int quantize_block(const void *shared, i64 block) {
    const struct quantization *job = shared;
    const i64 depth = job->depth, lanes = job->lanes, groups = pieces(lanes, job->group);
    const int bits = job->bits, byte_shift = bits == 2 ? 2 : bits == 4;
    const float levels = (1 << bits) - 1, largest = 0x1.fep127f; /* of bfloat16 */
    const float *input = (const float *)(intptr_t)job->input + block * lanes * depth;
    uint8_t *codes = (uint8_t *)(intptr_t)job->codes + block * pieces(depth * bits, 8) * lanes;
    uint16_t *scales = (uint16_t *)(intptr_t)job->scales + block * 2 * groups * depth;
    vec halves[least(job->group, lanes)], unit[least(job->group, lanes)];
    for (i64 g = 0; g < groups; g++) for (i64 k = 0; k < depth; k += WIDTH) {
        const i64 first = g * job->group, n = least(job->group, lanes - first), count = least(depth - k, WIDTH);
        vec low = splat(INFINITY), high = -low, mean = {0};
        for (i64 i = 0; i < n; i++) {
            const vec x = load(input, (first + i) * depth + k, count, FLOAT32);
            halves[i] = vmin(splat(largest), vmax(splat(-largest), x)) * 0.5f; /* in this order, a NaN stays */
            low = vmin(halves[i], low), high = vmax(halves[i], high);
        }
        const vec span = high - low, inverse = 1 / vmax(span, splat(FLT_MIN));
        for (i64 i = 0; i < n; i++) mean += unit[i] = (halves[i] - low) * inverse;
        mean /= (float)n;

        vec step = splat(1 / levels), base = {0};
        for (i64 round = 0; round < job->rounds; round++) {
            const vec per_step = 1 / step;
            vec sum = {0}, squares = {0}, covariance = {0};
            for (i64 i = 0; i < n; i++) {
                const vec code = code_for((unit[i] - base) * per_step, levels);
                sum += code, squares += code * code, covariance += code * (unit[i] - mean);
            }
            const vec variance = squares - sum * sum / (float)n;
            step = choose(variance > 0.25f, covariance / variance, step);
            base = mean - step * sum / (float)n;
        }

        const vec bottom = vmin(splat(largest), vmax(splat(-largest), 2 * (low + base * span)));
        const ivec offset = ((ivec)bottom + ((bottom < 0) & 0xffff)) & ~0xffff; /* rounded down */
        const vec half_offset = (vec)offset * 0.5f;
        const ivec wide = (ivec)vmin(2 * (step * span + (bottom * 0.5f - half_offset) / levels), splat(largest));
        const ivec scale = (wide + 0x7fff + (wide >> 16 & 1)) & ~0xffff; /* rounded to nearest */
        for (i64 j = 0; j < count; j++) {
            scales[g * depth + k + j] = scale[j] >> 16;
            scales[(groups + g) * depth + k + j] = offset[j] >> 16;
        }
        for (i64 i = 0; i < n; i++) {
            const vec code = code_for((halves[i] - half_offset) / ((vec)scale * 0.5f), levels);
            const ivec whole = __builtin_convertvector(code, ivec);
            for (i64 j = 0; j < count; j++)
                codes[((k + j) >> byte_shift) * lanes + first + i] |= whole[j] << ((k + j) * bits & 7);
        }
    }
    return 0;
}

static void NAME(quantize)(const struct quantization *job) {
    for_each(job->pool, job->blocks * job->depth * job->lanes > 32768, (struct loop){quantize_block, job, job->blocks});
}
