/* The two products of attention over one block of `calibrated`.
 *
 * Values are summed as coordinates, and only the sum meets the basis. So do the channels of keys that do not turn: the
 * basis is folded into the query. Those that turn are rebuilt a strip at a time, which is most of the work. */
#define prepare_queries NAME(prepare_queries)
#define combine_rows NAME(combine_rows)
#define cos_and_sin NAME(cos_and_sin)
#define angles_of NAME(angles_of)
#define rebuild_strip NAME(rebuild_strip)
#define score_strip NAME(score_strip)
#define transform_scores NAME(transform_scores)
#define sum_coordinates NAME(sum_coordinates)
#define transform_values NAME(transform_values)

/* out += the rows of `matrix`, which has `count` of `width`, each times its weight. */
INLINE void combine_rows(float *out, const float *weights, const float *matrix, i64 count, i64 width) {
    i64 k = 0;
#define COMBINE(vectors, lanes) { \
        vec sums[vectors] = {0}; \
        for (i64 i = 0; i < count; i++) UNROLLED for (int v = 0; v < vectors; v++) \
            sums[v] += weights[i] * load(matrix, i * width + k + v * WIDTH, lanes, FLOAT32); \
        UNROLLED for (int v = 0; v < vectors; v++) add_to(out + k + v * WIDTH, sums[v]); \
    }
    for (; k + 8 * WIDTH <= width; k += 8 * WIDTH) COMBINE(8, WIDTH)
    for (; k + 2 * WIDTH <= width; k += 2 * WIDTH) COMBINE(2, WIDTH)
    for (; k < width; k += WIDTH) COMBINE(1, width - k)
}

/* Split a task's queries into the channels that turn and the others. */
static void prepare_queries(struct task *task) {
    const struct transform *t = task->call->transform;
    struct workspace *w = task->workspace;
    const i64 dim = task->call->keys.dim, channels = turning_channels(t);
    for (i64 row = 0; row < task->rows; row++) {
        const float *query = task->query.data + row * task->query.stride;
        float *still = memcpy(w->sums, query, dim * sizeof(float));
        for (i64 k = 0; k < 2 * t->pairs; k++) w->turning[row * channels + k] = query[t->channels[k]], still[t->channels[k]] = 0;
        for (i64 c = 0; 2 * t->pairs < dim && c < dim; c++) {
            const float *basis = t->keys.basis + (task->head * dim + c) * dim;
            vec sum = {0};
            for (i64 k = 0; k < dim; k += WIDTH) sum += load(basis, k, dim - k, FLOAT32) * load(still, k, dim - k, FLOAT32);
            w->still[row * dim + c] = total(sum);
        }
    }
}

/* Of 32-bit phases: the nearest quarter turn, and Taylor polynomials for the rest. */
INLINE void cos_and_sin(uvec phases, float *cosines, float *sines) {
    const uvec quarters = (phases + (1u << 29)) >> 30;
    const vec x = __builtin_convertvector((ivec)(phases - (quarters << 30)), vec) * 1.46291808e-9f, xx = x * x;
    const vec cos = 1 + xx * (-1.f / 2 + xx * (1.f / 24 + xx * (-1.f / 720 + xx * (1.f / 40320))));
    const vec sin = x + x * xx * (-1.f / 6 + xx * (1.f / 120 + xx * (-1.f / 5040)));
    const ivec is_odd = (ivec)(quarters & 1) != 0;
    store(cosines, (vec)((uvec)choose(is_odd, sin, cos) ^ ((quarters + 1) & 2) << 30));
    store(sines, (vec)((uvec)choose(is_odd, cos, sin) ^ (quarters & 2) << 30));
}

/* Returns the cosines and sines that turn a block's keys, `[pairs, 2, BLOCK]`, and sets the queries that go with them.
 * If its positions are consecutive, all blocks share these, and the queries are turned back by the first position. */
INLINE const float *angles_of(const struct task *task, const int32_t *runs, i64 run_count) {
    const struct transform *t = task->call->transform;
    struct workspace *w = task->workspace;
    const i64 channels = turning_channels(t);
    if (runs[0] == runs[run_count - 1]) { /* unused runs repeat the last */
        for (i64 first = 0; first < t->pairs; first += WIDTH) {
            float cos[WIDTH], sin[WIDTH];
            const i64 count = least(t->pairs - first, WIDTH);
            cos_and_sin((uvec)load(t->rates, first, count, FLOAT32) * (uint32_t)(runs[0] >> 7), cos, sin);
            for (i64 row = 0; row < task->rows; row++) for (i64 i = 0, k = row * channels + 2 * first; i < count; i++, k += 2) {
                w->turned[k] = w->turning[k] * cos[i] + w->turning[k + 1] * sin[i];
                w->turned[k + 1] = w->turning[k + 1] * cos[i] - w->turning[k] * sin[i];
            }
        }
        return t->within_block;
    }
    uint32_t positions[BLOCK];
    for (i64 token = 0, run = 0; token < BLOCK; token++) {
        while (run + 1 < run_count && (runs[run + 1] & 127) <= token) run++;
        positions[token] = token + (runs[run] >> 7);
    }
    for (i64 pair = 0; pair < t->pairs; pair++) for (i64 token = 0; token < BLOCK; token += WIDTH) {
        float *cosines = w->angles + 2 * pair * BLOCK + token;
        cos_and_sin((uvec)load(positions, token, WIDTH, FLOAT32) * t->rates[pair], cosines, cosines + BLOCK);
    }
    memcpy(w->turned, w->turning, task->rows * channels * sizeof(float));
    return w->angles;
}

/* keys[channel][t] for a strip, turned. `basis` is `[channels / CHANNELS, coded coordinates, CHANNELS]`. */
INLINE void rebuild_strip(const struct workspace *w, i64 channels, const float *angles) {
    enum { VECTORS = WIDTH == 16 ? 4 : 2 }; /* only AVX-512 has the registers for more */
    const i64 count = w->block.count;
    for (i64 first = 0; first < channels; first += CHANNELS) for (int t = 0; t < STRIP; t += VECTORS * WIDTH) {
        const float *basis = w->basis + first * count, *levels = w->levels + t;
        vec sums[CHANNELS][VECTORS];
        UNROLLED for (int k = 0; k < CHANNELS; k++) UNROLLED for (int v = 0; v < VECTORS; v++) sums[k][v] = splat(w->centre[first + k]);
        for (i64 i = 0; i < count; i++, basis += CHANNELS, levels += STRIP) {
            vec level[VECTORS];
            UNROLLED for (int v = 0; v < VECTORS; v++) level[v] = load(levels, v * WIDTH, WIDTH, FLOAT32);
            UNROLLED for (int k = 0; k < CHANNELS; k++) UNROLLED for (int v = 0; v < VECTORS; v++) sums[k][v] += basis[k] * level[v];
        }
        UNROLLED for (int k = 0; k < CHANNELS; k += 2) UNROLLED for (int v = 0; v < VECTORS; v++) {
            const i64 token = t + v * WIDTH;
            const vec cos = load(angles, (first + k) * BLOCK + token, WIDTH, FLOAT32);
            const vec sin = load(angles, (first + k + 1) * BLOCK + token, WIDTH, FLOAT32);
            store(w->keys + (first + k) * STRIP + token, sums[k][v] * cos - sums[k + 1][v] * sin);
            store(w->keys + (first + k + 1) * STRIP + token, sums[k + 1][v] * cos + sums[k][v] * sin);
        }
    }
}

/* out[r][t] += sum over i of in[r][column of i] * strip[i][t]. The column is `i`, or else the coordinate `coded[i]`. */
INLINE void score_strip(const int rows, struct matrix out, struct matrix in, const float *strip, i64 count,
                        const struct coded *coded) {
    vec sums[3][STRIP / WIDTH] = {0};
    for (i64 i = 0; i < count; i++) UNROLLED for (int v = 0; v < STRIP / WIDTH; v++) {
        const vec x = load(strip, i * STRIP + v * WIDTH, WIDTH, FLOAT32);
        UNROLLED for (int r = 0; r < rows; r++) sums[r][v] += in.data[r * in.stride + (coded ? coded[i].coordinate : i)] * x;
    }
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < STRIP / WIDTH; v++)
        add_to(out.data + r * out.stride + v * WIDTH, sums[r][v]);
}

/* Calls `function` on up to three rows at a time, with their number as a constant. */
#define BY_THREE_ROWS(rows, function, out, in, ...) \
    for (i64 r = 0; r < rows; r += 3) { \
        const struct matrix outs = {out.data + r * out.stride, out.stride}, ins = {in.data + r * in.stride, in.stride}; \
        if (rows - r == 1) function(1, outs, ins, __VA_ARGS__); \
        else if (rows - r == 2) function(2, outs, ins, __VA_ARGS__); \
        else function(3, outs, ins, __VA_ARGS__); \
    }

/* Adds the products of the queries with a block's keys to the task's scores. */
static void transform_scores(const struct task *task, const struct source *keys) {
    const struct transform *t = task->call->transform;
    struct workspace *w = task->workspace;
    const struct block *block = &w->block;
    const i64 dim = task->call->keys.dim, channels = turning_channels(t), bytes = t->keys.bytes[task->head];
    read_header(&w->block, (const uint16_t *)keys->scales[0], t->keys.mean + task->head * dim, dim, bytes);
    widen_codes((ivec *)w->windows, (const uint8_t *)keys->data[0], bytes);

    const float *angles = NULL, *basis = t->turning_basis + task->head * dim * channels;
    if (channels) {
        angles = angles_of(task, keys->runs, keys->run_count);
        combine_rows(memset(w->centre, 0, channels * sizeof(float)), block->means, basis, dim, channels);
        for (i64 i = 0; i < block->count; i++) for (i64 k = 0; k < channels; k += CHANNELS)
            memcpy(w->basis + k * block->count + i * CHANNELS, basis + block->coded[i].coordinate * channels + k,
                   CHANNELS * sizeof(float));
    }
    const int has_still_channels = 2 * t->pairs < dim;
    for (i64 row = 0; has_still_channels && row < task->rows; row++) {
        vec sum = {0};
        for (i64 c = 0; c < dim; c += WIDTH)
            sum += load(block->means, c, dim - c, FLOAT32) * load(w->still, row * dim + c, dim - c, FLOAT32);
        const vec of_mean = splat(total(sum));
        for (i64 token = 0; token < BLOCK; token += WIDTH) add_to(task->scores.data + row * task->scores.stride + token, of_mean);
    }

    const struct matrix still = {w->still, dim}, turned = {w->turned, channels};
    for (i64 token = 0; token < BLOCK; token += STRIP) {
        const struct matrix scores = {task->scores.data + token, task->scores.stride};
        unpack_strip((struct matrix){w->levels, STRIP}, (const ivec *)w->windows, block, token);
        if (has_still_channels) BY_THREE_ROWS(task->rows, score_strip, scores, still, w->levels, block->count, block->coded)
        if (!channels) continue;
        rebuild_strip(w, channels, angles + token);
        BY_THREE_ROWS(task->rows, score_strip, scores, turned, w->keys, channels, NULL)
    }
}

/* out[r] += the weighted sum of a block's values: first in coordinates, then through the basis. */
INLINE void sum_coordinates(const int rows, struct matrix out, struct matrix weights, const struct workspace *w,
                            const float *basis, i64 dim) {
    const struct block *block = &w->block;
    float sums[3][dim];
    UNROLLED for (int r = 0; r < rows; r++) {
        vec sum = {0};
        for (int t = 0; t < BLOCK; t += WIDTH) sum += load(weights.data, r * weights.stride + t, WIDTH, FLOAT32);
        const float weight = total(sum);
        for (i64 c = 0; c < dim; c++) sums[r][c] = weight * block->means[c];
    }
    for (i64 first = 0; first < block->count; first += 4) {
        const float *levels[4];
        vec products[3][4] = {0};
        UNROLLED for (int i = 0; i < 4; i++) levels[i] = w->levels + least(first + i, block->count - 1) * BLOCK;
        for (int t = 0; t < BLOCK; t += WIDTH) UNROLLED for (int i = 0; i < 4; i++) {
            const vec level = load(levels[i], t, WIDTH, FLOAT32);
            UNROLLED for (int r = 0; r < rows; r++) products[r][i] += load(weights.data, r * weights.stride + t, WIDTH, FLOAT32) * level;
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            const vec totals = four_totals(products[r][0], products[r][1], products[r][2], products[r][3]);
            UNROLLED for (int i = 0; i < 4; i++) if (first + i < block->count) sums[r][block->coded[first + i].coordinate] += totals[i];
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) combine_rows(out.data + r * out.stride, sums[r], basis, dim, dim);
}

static void transform_values(const struct task *task, const struct source *values) {
    const struct coder *coder = &task->call->transform->values;
    struct workspace *w = task->workspace;
    const i64 dim = task->call->values.dim, bytes = coder->bytes[task->head];
    read_header(&w->block, (const uint16_t *)values->scales[0], coder->mean + task->head * dim, dim, bytes);
    widen_codes((ivec *)w->windows, (const uint8_t *)values->data[0], bytes);
    for (i64 token = 0; token < BLOCK; token += STRIP)
        unpack_strip((struct matrix){w->levels + token, BLOCK}, (const ivec *)w->windows, &w->block, token);
    BY_THREE_ROWS(task->rows, sum_coordinates, task->output, task->scores, w, coder->basis + task->head * dim * dim, dim)
}
