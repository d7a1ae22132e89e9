/* The two products of attention over one block of `calibrated`.
 *
 * Values are summed as coordinates, and only the sum meets the basis. For the channels of keys that turn alike
 * throughout the block, the basis is folded into the query. The others are rebuilt, a strip of tokens at a time.
 *
 * Levels are multiplied as 16-bit integers, which is good to about 1e-4 of their spread. The codes' own error is more
 * than a hundred times that. A factor fits 16 bits, and the factors of one sum add up to less than 2**17. */
#define combine_rows NAME(combine_rows)
#define factor_unit NAME(factor_unit)
#define prepare_queries NAME(prepare_queries)
#define cos_and_sin NAME(cos_and_sin)
#define turn_queries NAME(turn_queries)
#define own_angles NAME(own_angles)
#define fold_queries NAME(fold_queries)
#define round_factors NAME(round_factors)
#define unpack_pairs NAME(unpack_pairs)
#define multiply_strip NAME(multiply_strip)
#define score_strip NAME(score_strip)
#define transform_scores NAME(transform_scores)
#define round_weights NAME(round_weights)
#define sum_coordinates NAME(sum_coordinates)
#define transform_values NAME(transform_values)

/* What the integer 1 stands for, among factors of these magnitudes. In this order, a NaN stays. */
INLINE vec factor_unit(vec largest, vec sum) { return vmax(vmax(largest, splat(1e-30f)), sum * (1 / 3.8f)) * (1.f / 32767); }

/* out += the rows of `matrix`, which has `count` of `width`, each times its weight. */
INLINE void combine_rows(float *out, const float *weights, const float *matrix, i64 stride, i64 count, i64 width) {
    i64 k = 0;
#define COMBINE(vectors, lanes) { \
        vec sums[vectors] = {0}; \
        for (i64 i = 0; i < count; i++) UNROLLED for (int v = 0; v < vectors; v++) \
            sums[v] += weights[i] * load(matrix, i * stride + k + v * WIDTH, lanes, FLOAT32); \
        UNROLLED for (int v = 0; v < vectors; v++) add_to(out + k + v * WIDTH, sums[v]); \
    }
    for (; k + 8 * WIDTH <= width; k += 8 * WIDTH) COMBINE(8, WIDTH)
    for (; k + 4 * WIDTH <= width; k += 4 * WIDTH) COMBINE(4, WIDTH)
    for (; k + 2 * WIDTH <= width; k += 2 * WIDTH) COMBINE(2, WIDTH)
    for (; k < width; k += WIDTH) COMBINE(1, width - k)
}

/* Fill the workspace's `queries`, and the `columns` that are the same for all blocks. */
static void prepare_queries(struct task *task) {
    const struct transform *t = task->call->transform;
    struct workspace *w = task->workspace;
    const i64 dim = task->call->keys.dim;
    for (i64 c = 0; c < dim; c++)
        memcpy(w->columns.data + c * w->columns.stride + w->row_columns, t->keys.basis + (task->head * dim + c) * dim,
               2 * t->pairs * sizeof(float));
    for (i64 row = 0; row < task->rows; row++) for (i64 k = 0; k < dim; k++)
        w->queries.data[row * w->queries.stride + k] = task->query.data[row * task->query.stride + t->channels[k]];
    memcpy(w->turned.data, w->queries.data, task->rows * w->queries.stride * sizeof(float));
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

/* For a block of consecutive positions: turn the queries back, so that its keys seem to start at position 0. */
INLINE void turn_queries(const struct task *task, int32_t start) {
    const struct transform *t = task->call->transform;
    const struct workspace *w = task->workspace;
    for (i64 first = 0; first < t->pairs; first += WIDTH) {
        float cos[WIDTH], sin[WIDTH];
        const i64 count = least(t->pairs - first, WIDTH);
        const uvec positions = (uvec)(start + (~first_lanes(t->fast_pairs - first) & BLOCK / 2));
        cos_and_sin((uvec)load(t->rates, first, count, FLOAT32) * positions, cos, sin);
        for (i64 row = 0; row < task->rows; row++) {
            const float *restrict from = w->queries.data + row * w->queries.stride + 2 * first;
            float *restrict to = w->turned.data + row * w->turned.stride + 2 * first;
            for (i64 i = 0; i < count; i++) {
                to[2 * i] = from[2 * i] * cos[i] + from[2 * i + 1] * sin[i];
                to[2 * i + 1] = from[2 * i + 1] * cos[i] - from[2 * i] * sin[i];
            }
        }
    }
}

/* For any other block: the cosines and sines of its tokens, `[pairs, 2, BLOCK]`. */
INLINE const float *own_angles(const struct task *task, const int32_t *runs, i64 run_count) {
    const struct transform *t = task->call->transform;
    uint32_t positions[BLOCK];
    for (i64 token = 0, run = 0; token < BLOCK; token++) {
        while (run + 1 < run_count && (runs[run + 1] & (BLOCK - 1)) <= token) run++;
        positions[token] = token + (runs[run] >> 7);
    }
    for (i64 pair = 0; pair < t->pairs; pair++) for (i64 token = 0; token < BLOCK; token += WIDTH) {
        float *cosines = task->workspace->angles + 2 * pair * BLOCK + token;
        cos_and_sin((uvec)load(positions, token, WIDTH, FLOAT32) * t->rates[pair], cosines, cosines + BLOCK);
    }
    return task->workspace->angles;
}

/* out[c][r] = the product of row c of the basis with in[r], from the channel `first` on. `out.stride` must be 1. */
INLINE void fold_queries(const int rows, struct matrix out, struct matrix in, i64 stride, const float *basis, i64 first,
                         i64 dim) {
    for (i64 c = 0; c < dim; c++) {
        vec sums[3] = {0};
#define FOLD(k, lanes) { \
            const vec x = load(basis, c * dim + k, lanes, FLOAT32); \
            UNROLLED for (int r = 0; r < rows; r++) sums[r] += x * load(in.data, r * in.stride + k, WIDTH, FLOAT32); \
        }
        i64 k = dim;
        while (k - WIDTH >= first) { k -= WIDTH; FOLD(k, WIDTH) }
        if (k > first && first + WIDTH <= dim) { /* a whole vector is quicker to read than a part */
            const vec x = choose(first_lanes(k - first), load(basis, c * dim + first, WIDTH, FLOAT32), splat(0));
            UNROLLED for (int r = 0; r < rows; r++) sums[r] += x * load(in.data, r * in.stride + first, WIDTH, FLOAT32);
        } else if (k > first) FOLD(first, k - first)
        const vec totals = four_totals(sums[0], sums[1], sums[2], sums[2]);
        UNROLLED for (int r = 0; r < rows; r++) out.data[c * stride + r] = totals[r];
    }
}

/* Fill the workspace's `factors` and `units`, for a multiple of 16 columns. */
INLINE void round_factors(struct workspace *w, i64 width) {
    const struct coded *coded = w->block.coded;
    const i64 stride = w->columns.stride, count = w->block.count;
    for (i64 k = 0; k < width; k += 16) {
        const float *columns = w->columns.data + k;
#define FACTOR(i) (load(columns, coded[i].coordinate * stride + v * WIDTH, WIDTH, FLOAT32) * coded[i].scale)
        vec largest[16 / WIDTH] = {0}, sums[16 / WIDTH] = {0}, inverse[16 / WIDTH];
        for (i64 i = 0; i < count; i++) UNROLLED for (int v = 0; v < 16 / WIDTH; v++) {
            const vec magnitude = (vec)((ivec)FACTOR(i) & INT32_MAX);
            largest[v] = vmax(magnitude, largest[v]), sums[v] += magnitude;
        }
        UNROLLED for (int v = 0; v < 16 / WIDTH; v++) {
            const vec unit = factor_unit(largest[v], sums[v]);
            inverse[v] = 1 / unit, store(w->units + k + v * WIDTH, unit * (1 / LEVEL_UNIT));
        }
        for (i64 i = 0; i < count; i += 2) UNROLLED for (int v = 0; v < 16 / WIDTH; v++)
            ((ivec *)w->factors)[(i / 2 * stride + k) / WIDTH + v] = paired(rounded(FACTOR(i) * inverse[v]), rounded(FACTOR(i + 1) * inverse[v]));
    }
}

/* The levels of a strip as `[pairs of coded coordinates, STRIP]`, where a lane has both for one token. */
INLINE void unpack_pairs(const struct workspace *w, i64 token) {
    struct history histories[2] = {0};
    ivec *levels = w->levels;
    for (const struct coded *c = w->block.coded, *end = c + w->block.count; c < end; c += 2, levels += 4) {
        ivec first[2], second[2];
        UNROLLED for (int v = 0; v < 2; v++) first[v] = next_levels(w, c, token + 2 * v * WIDTH, histories + v);
        UNROLLED for (int v = 0; v < 2; v++) second[v] = next_levels(w, c + 1, token + 2 * v * WIDTH, histories + v);
        UNROLLED for (int v = 0; v < 2; v++) {
            levels[2 * v] = paired(first[v], second[v]);
            levels[2 * v + 1] = (ivec)((uvec)first[v] >> 16) | (second[v] & ~0xffff);
        }
    }
}

/* Multiply a strip's levels by the columns. Those of rows are scores. Channels are turned, and go to `keys`. */
INLINE void multiply_strip(const struct workspace *w, struct matrix scores, i64 rows, i64 channels, const float *angles) {
    enum { VECTORS = WIDTH == 16 ? 4 : 2 }; /* only AVX-512 has the registers for more */
    const i64 pairs = (w->block.count + 1) / 2, stride = w->columns.stride, row_columns = w->row_columns;
    const float *units = w->units, *centre = w->centre;
    float *keys = w->keys;
    for (i64 first = 0; first < row_columns + channels; first += COLUMNS) for (int t = 0; t < STRIP; t += VECTORS * WIDTH) {
        const uint32_t *factors = (const uint32_t *)w->factors + first;
        const ivec *levels = (const ivec *)w->levels + t / WIDTH;
        ivec sums[COLUMNS][VECTORS] = {0};
        TWICE_UNROLLED for (i64 i = 0; i < pairs; i++, factors += stride, levels += STRIP / WIDTH)
            UNROLLED for (int k = 0; k < COLUMNS; k++) UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[k][v] += pair_products(both(factors[k]), levels[v]);
#define COLUMN(k) (__builtin_convertvector(sums[k][v], vec) * units[first + k] + centre[first + k])
        if (first >= row_columns) {
            UNROLLED for (int k = 0; k < COLUMNS; k += 2) UNROLLED for (int v = 0; v < VECTORS; v++) {
                const i64 token = t + v * WIDTH, channel = first + k - row_columns;
                const vec cos = load(angles, channel * BLOCK + token, WIDTH, FLOAT32), x = COLUMN(k);
                const vec sin = load(angles, (channel + 1) * BLOCK + token, WIDTH, FLOAT32), y = COLUMN(k + 1);
                store(keys + channel * STRIP + token, x * cos - y * sin);
                store(keys + (channel + 1) * STRIP + token, y * cos + x * sin);
            }
        } else UNROLLED for (int k = 0; k < COLUMNS; k++) UNROLLED for (int v = 0; v < VECTORS; v++) {
            if (first + k < rows) add_to(scores.data + (first + k) * scores.stride + t + v * WIDTH, COLUMN(k));
        }
    }
}

/* out[r][t] += in[r] . keys[:, t] */
INLINE void score_strip(const int rows, struct matrix out, struct matrix in, const float *keys, i64 channels) {
    vec sums[3][STRIP / WIDTH] = {0};
    for (i64 k = 0; k < channels; k++) UNROLLED for (int v = 0; v < STRIP / WIDTH; v++) {
        const vec x = load(keys, k * STRIP + v * WIDTH, WIDTH, FLOAT32);
        UNROLLED for (int r = 0; r < rows; r++) sums[r][v] += in.data[r * in.stride + k] * x;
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
    const i64 dim = task->call->keys.dim, rows = task->rows, stride = w->columns.stride;
    read_block(w, keys, &t->keys, task->head, dim);

    struct matrix queries = w->queries;
    const float *angles = w->angles;
    i64 rebuilt = 2 * t->pairs;
    if (t->pairs && keys->runs[0] == keys->runs[keys->run_count - 1]) {
        turn_queries(task, keys->runs[0] >> 7);
        queries = w->turned, angles = t->fast_pairs ? t->within_block : angles, rebuilt = 2 * t->fast_pairs;
    } else if (t->pairs) angles = own_angles(task, keys->runs, keys->run_count);

    const struct matrix folded = {w->columns.data, 1};
    const i64 width = pieces(w->row_columns + rebuilt, 16) * 16;
    BY_THREE_ROWS(rows, fold_queries, folded, queries, stride, t->keys.basis + task->head * dim * dim, rebuilt, dim)
    combine_rows(memset(w->centre, 0, width * sizeof(float)), w->block.means, w->columns.data, stride, dim, width);
    round_factors(w, width);
    for (i64 token = 0; token < BLOCK; token += STRIP) {
        const struct matrix scores = {task->scores.data + token, task->scores.stride};
        unpack_pairs(w, token);
        multiply_strip(w, scores, rows, rebuilt, angles + token);
        BY_THREE_ROWS(rows, score_strip, scores, queries, w->keys, rebuilt)
    }
}

/* A row's weights as integers, laid out as the levels are. Returns what 1 stands for, and sets their `sum`. */
INLINE float round_weights(ivec *integers, const float *weights, float *sum) {
    vec largest = {0}, sums = {0};
    for (int t = 0; t < BLOCK; t += WIDTH) {
        const vec x = load(weights, t, WIDTH, FLOAT32);
        largest = vmax(x, largest), sums += x;
    }
    const float unit = factor_unit(splat(largest_lane(largest)), splat(*sum = total(sums)))[0], inverse = 1 / unit;
    for (int t = 0; t < BLOCK; t += 2 * WIDTH)
        *integers++ = paired(rounded(load(weights, t, WIDTH, FLOAT32) * inverse), rounded(load(weights, t + WIDTH, WIDTH, FLOAT32) * inverse));
    return unit;
}

/* out[r] += the weighted sum of a block's values: first in coordinates, then through the basis. */
INLINE void sum_coordinates(const int rows, struct matrix out, struct matrix weights, const struct workspace *w,
                            const float *basis, i64 dim) {
    enum { VECTORS = BLOCK / (2 * WIDTH) };
    const struct coded *coded = w->block.coded;
    const i64 count = w->block.count;
    float *restrict sums = w->sums, units[3];
    ivec integers[3][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) {
        float weight;
        units[r] = round_weights(integers[r], weights.data + r * weights.stride, &weight) * (1 / LEVEL_UNIT);
        for (i64 c = 0; c < dim; c++) sums[r * dim + c] = weight * w->block.means[c];
    }
    for (i64 i = 0; i < count; i++) {
        const ivec *levels = (const ivec *)w->levels + i * VECTORS;
        ivec products[3] = {0};
        UNROLLED for (int v = 0; v < VECTORS; v++) UNROLLED for (int r = 0; r < rows; r++)
            products[r] += pair_products(integers[r][v], levels[v]);
#define ROW(r) __builtin_convertvector(products[r], vec)
        const vec totals = four_totals(ROW(0), ROW(1), ROW(2), ROW(2)) * coded[i].scale;
        UNROLLED for (int r = 0; r < rows; r++) sums[r * dim + coded[i].coordinate] += totals[r] * units[r];
    }
    UNROLLED for (int r = 0; r < rows; r++) combine_rows(out.data + r * out.stride, sums + r * dim, basis, dim, dim, dim);
}

static void transform_values(const struct task *task, const struct source *values) {
    const struct coder *coder = &task->call->transform->values;
    struct workspace *w = task->workspace;
    const i64 dim = task->call->values.dim;
    read_block(w, values, coder, task->head, dim);
    for (i64 token = 0; token < BLOCK; token += 2 * STRIP) {
        struct history histories[4] = {0};
        ivec *levels = (ivec *)w->levels + token / (2 * WIDTH);
        for (const struct coded *c = w->block.coded, *end = c + w->block.count; c < end; c++, levels += BLOCK / (2 * WIDTH)) {
            ivec found[4];
            UNROLLED for (int v = 0; v < 4; v++) found[v] = next_levels(w, c, token + 2 * v * WIDTH, histories + v);
            UNROLLED for (int v = 0; v < 4; v++) levels[v] = found[v];
        }
    }
    BY_THREE_ROWS(task->rows, sum_coordinates, task->output, task->scores, w, coder->basis + task->head * dim * dim, dim)
}
