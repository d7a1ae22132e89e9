/* Attention of a few query rows over first tokens, packed blocks and an exact tail.
 *
 * A task is one stored head of one batch row, over a range of tiles. For each tile it computes scores, applies the mask,
 * updates a running softmax and adds up values. Tasks that split the tokens are merged by log-sum-exp. */
#define task NAME(task)
#define packed_rows NAME(packed_rows)
#define exact_scores NAME(exact_scores)
#define exact_values NAME(exact_values)
#define multiply NAME(multiply)
#define multiply_as NAME(multiply_as)
#define mask_row NAME(mask_row)
#define apply_mask NAME(apply_mask)
#define is_hidden NAME(is_hidden)
#define soften NAME(soften)
#define run_tile NAME(run_tile)
#define run_task NAME(run_task)

#ifndef TILE
#define TILE 128 /* tokens between two softmax updates */
#define ROWS 4   /* query rows that share one pass over the data; their sums stay in registers */
#define AHEAD 2048 /* bytes to prefetch */
enum { FIRST, BLOCKS, TAIL };
INLINE i64 padded(i64 floats) { return (pieces(floats, 16) + 1) * 16; }
INLINE float *zeroed(i64 floats) {
    float *memory = aligned_alloc(64, padded(floats) * sizeof(float));
    return memory ? memset(memory, 0, padded(floats) * sizeof(float)) : NULL;
}
/* Row `r` of a matrix starts at `data + r * stride`. Rows have WIDTH spare floats, so stores need no bounds. */
struct matrix { float *data; i64 stride; };
/* The tokens to multiply with: `count` packed blocks if there are scales, else `count` exact tokens. */
struct source { const char *data, *scales; i64 step, scales_step, count; };
/* What the tasks of a call share. Tiles run through the first tokens, the blocks and the tail. */
struct job {
    const struct call *call;
    float scale;
    i64 blocks_per_tile, first_end, packed_end, tiles, splits, result_size;
    float *results;
};
#endif

struct task {
    const struct call *call;
    i64 batch, head, rows;
    struct matrix query, scores, folded, output;
    float *maximum, *sum;
};

/* out[r][lane] += sum over k of in[r][k] * block[k][lane], with the scales folded into `in` and the offsets into a bias. */
INLINE void packed_rows(const int rows, const int bits, struct matrix out, struct matrix in, struct matrix folded,
                        const uint8_t *codes, const char *scales, i64 depth, i64 lanes, i64 group) {
    const int per_byte = 8 / bits;
    const i64 groups = pieces(lanes, group);
    for (i64 g = 0; g < groups; g++) {
        vec bias[ROWS] = {0};
        for (i64 k = 0; k < depth; k += WIDTH) {
            __builtin_prefetch(scales + AHEAD / 2 + 4 * (g * depth + k)); /* at this pace, it covers the offsets too */
            const vec scale = load(scales, g * depth + k, depth - k, BFLOAT16);
            const vec offset = load(scales, (groups + g) * depth + k, depth - k, BFLOAT16);
            UNROLLED for (int r = 0; r < rows; r++) {
                const vec x = load(in.data, r * in.stride + k, depth - k, FLOAT32);
                store(folded.data + r * folded.stride + k, x * scale);
                bias[r] += x * offset;
            }
        }
        UNROLLED for (int r = 0; r < rows; r++) bias[r] = splat(total(bias[r]));
        const i64 end = least(lanes, (g + 1) * group);
        i64 lane = g * group;
        for (; lane + 2 * WIDTH <= end; lane += 2 * WIDTH) {
            vec sums[ROWS][2];
            UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = bias[r];
            const uint8_t *bytes = codes + lane;
            for (i64 k = 0; k < depth; k += per_byte, bytes += lanes) {
                __builtin_prefetch(bytes + AHEAD);
                const ivec left = load_bytes(bytes, WIDTH), right = load_bytes(bytes + WIDTH, WIDTH);
                UNROLLED for (int i = 0; i < per_byte; i++) {
                    const int keep = i + 1 < per_byte ? (1 << bits) - 1 : -1;
                    const vec a = __builtin_convertvector(left >> (i * bits) & keep, vec);
                    const vec b = __builtin_convertvector(right >> (i * bits) & keep, vec);
                    UNROLLED for (int r = 0; r < rows; r++) {
                        const float x = folded.data[r * folded.stride + k + i];
                        sums[r][0] += x * a, sums[r][1] += x * b;
                    }
                }
            }
            UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int i = 0; i < 2; i++)
                add_to(out.data + r * out.stride + lane + i * WIDTH, sums[r][i]);
        }
        for (; lane < end; lane += WIDTH) { /* what is left of a narrow or ragged group */
            const i64 count = least(end - lane, WIDTH);
            vec sums[ROWS];
            UNROLLED for (int r = 0; r < rows; r++) sums[r] = choose(first_lanes(count), bias[r], splat(0));
            for (i64 k = 0; k < depth; k++) {
                const ivec code = load_bytes(codes + k / per_byte * lanes + lane, count) >> (int)(k % per_byte * bits);
                const vec a = __builtin_convertvector(code & ((1 << bits) - 1), vec);
                UNROLLED for (int r = 0; r < rows; r++) sums[r] += folded.data[r * folded.stride + k] * a;
            }
            UNROLLED for (int r = 0; r < rows; r++) add_to(out.data + r * out.stride + lane, sums[r]);
        }
    }
}

/* out[r][t] = in[r] . keys[t]. The lanes of WIDTH tokens' products are summed together, by folding pairs. */
INLINE void exact_scores(const int rows, const int format, struct matrix out, struct matrix in, struct source keys,
                         i64 dim) {
    for (i64 t = 0; t < keys.count; t += WIDTH) {
        vec pairs[ROWS][WIDTH / 2];
        for (int i = 0; i < WIDTH / 2; i++) {
            const char *even = keys.data + least(t + 2 * i, keys.count - 1) * keys.step;
            const char *odd = keys.data + least(t + 2 * i + 1, keys.count - 1) * keys.step;
            vec sums[ROWS][2] = {0};
            i64 k = 0;
#define DOT(count) { \
                __builtin_prefetch(even + AHEAD + k * (format == FLOAT32 ? 4 : 2)); \
                __builtin_prefetch(odd + AHEAD + k * (format == FLOAT32 ? 4 : 2)); \
                const vec a = load(even, k, count, format), b = load(odd, k, count, format); \
                UNROLLED for (int r = 0; r < rows; r++) { \
                    const vec x = load(in.data, r * in.stride + k, WIDTH, FLOAT32); \
                    sums[r][0] += x * a, sums[r][1] += x * b; \
                } \
            }
            for (; k + WIDTH <= dim; k += WIDTH) DOT(WIDTH)
            if (k < dim) DOT(dim - k)
            UNROLLED for (int r = 0; r < rows; r++) pairs[r][i] = fold(sums[r][0], sums[r][1]);
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            UNROLLED for (int left = WIDTH / 4; left; left /= 2)
                UNROLLED for (int i = 0; i < left; i++) pairs[r][i] = fold(pairs[r][2 * i], pairs[r][2 * i + 1]);
            store(out.data + r * out.stride + t, pairs[r][0]);
        }
    }
}

/* out[r] += sum over t of in[r][t] * values[t] */
INLINE void exact_values(const int rows, const int format, struct matrix out, struct matrix in, struct source values,
                         i64 dim) {
    i64 k = 0;
#define WEIGH(vectors, lanes) { \
        vec sums[ROWS][vectors] = {0}; \
        const char *token = values.data; \
        for (i64 t = 0; t < values.count; t++, token += values.step) UNROLLED for (int i = 0; i < vectors; i++) { \
            __builtin_prefetch(token + AHEAD + (k + i * WIDTH) * (format == FLOAT32 ? 4 : 2)); \
            const vec a = load(token, k + i * WIDTH, lanes, format); \
            UNROLLED for (int r = 0; r < rows; r++) sums[r][i] += in.data[r * in.stride + t] * a; \
        } \
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int i = 0; i < vectors; i++) \
            add_to(out.data + r * out.stride + k + i * WIDTH, sums[r][i]); \
    }
    if (WIDTH == 16) /* only AVX-512 has the registers for this */
        for (; k + 4 * WIDTH <= dim; k += 4 * WIDTH) WEIGH(4, WIDTH)
    for (; k + 2 * WIDTH <= dim; k += 2 * WIDTH) WEIGH(2, WIDTH)
    for (; k < dim; k += WIDTH) WEIGH(1, dim - k)
}

INLINE void multiply_as(const int rows, const struct task *task, const struct side *side, struct matrix out,
                        struct matrix in, struct source from) {
    const int is_keys = side == &task->call->keys;
    const i64 group = task->call->group, dim = side->dim;
#define FOR_FORMAT(function) \
    (side->format == FLOAT32    ? function(rows, FLOAT32, out, in, from, dim) \
     : side->format == BFLOAT16 ? function(rows, BFLOAT16, out, in, from, dim) \
                                : function(rows, FLOAT16, out, in, from, dim))
#define FOR_BITS(bits) \
    packed_rows(rows, bits, out, in, task->folded, (const uint8_t *)from.data + i * from.step, \
                from.scales + i * from.scales_step, is_keys ? dim : group, is_keys ? group : dim, group)
    if (!from.scales) is_keys ? FOR_FORMAT(exact_scores) : FOR_FORMAT(exact_values);
    else for (i64 i = 0; i < from.count; i++) {
        side->bits == 2 ? FOR_BITS(2) : side->bits == 4 ? FOR_BITS(4) : FOR_BITS(8);
        if (is_keys) out.data += group;
        else in.data += group;
    }
}

/* Keys turn queries into scores; values turn weights into output. */
static void multiply(const struct task *task, const struct side *side, struct matrix out, struct matrix in,
                     struct source from) {
    for (i64 left = task->rows; left > 0; left -= ROWS, out.data += ROWS * out.stride, in.data += ROWS * in.stride) {
        if (left == 1) multiply_as(1, task, side, out, in, from);
        else if (left == 2) multiply_as(2, task, side, out, in, from);
        else if (left == 3) multiply_as(3, task, side, out, in, from);
        else multiply_as(ROWS, task, side, out, in, from);
    }
}

INLINE const char *mask_row(const struct task *task, i64 row) {
    const struct call *c = task->call;
    return at(&c->mask, task->batch, task->head * c->repeats + row / c->queries, row % c->queries);
}

/* Apply one row's mask to `count` scores that start at `column`. */
INLINE void apply_mask(const struct task *task, i64 row, float *scores, i64 column, i64 count) {
    if (!task->call->mask.address) return;
    const char *mask = mask_row(task, row);
    for (i64 t = 0; t < count; t += WIDTH) {
        const i64 lanes = least(count - t, WIDTH);
        const vec x = load(scores, t, WIDTH, FLOAT32);
        if (task->call->boolean_mask) {
            const ivec hidden = (load_bytes((const uint8_t *)mask + column + t, lanes) == 0) & first_lanes(lanes);
            store(scores + t, choose(hidden, splat(-INFINITY), x));
        } else store(scores + t, x + load(mask, column + t, lanes, FLOAT32));
    }
}

/* Whether a boolean mask hides all these columns, as padding and passed windows do. */
INLINE int is_hidden(const struct task *task, i64 column, i64 count) {
    if (!task->call->boolean_mask) return 0;
    for (i64 row = 0; row < task->rows; row++)
        if (memchr(mask_row(task, row) + column, 1, count)) return 0;
    return 1;
}

/* Turn a row's scores into weights, and rescale what it has summed so far. */
INLINE void soften(struct task *task, i64 row, float *scores, i64 count) {
    store(scores + count, splat(-INFINITY));
    vec peaks = splat(task->maximum[row]), sums = {0};
    for (i64 t = 0; t < count; t += WIDTH) peaks = vmax(load(scores, t, WIDTH, FLOAT32), peaks);
    float peak = peaks[0];
    UNROLLED for (int i = 1; i < WIDTH; i++) peak = peaks[i] > peak ? peaks[i] : peak;
    for (i64 t = 0; t < count; t += WIDTH) {
        const vec weights = vexp(load(scores, t, WIDTH, FLOAT32) - peak);
        store(scores + t, weights);
        sums += weights;
    }
    if (peak > task->maximum[row]) {
        const vec decay = vexp(splat(task->maximum[row] - peak));
        float *output = task->output.data + row * task->output.stride;
        for (i64 k = 0; k < task->call->values.dim; k += WIDTH) store(output + k, load(output, k, WIDTH, FLOAT32) * decay);
        task->sum[row] *= decay[0];
        task->maximum[row] = peak;
    }
    task->sum[row] += total(sums);
}

/* Entries `start` to `start + count` of the first tokens, the blocks or the tail. */
static void run_tile(struct task *task, int region, i64 start, i64 count) {
    const struct call *c = task->call;
    const i64 length = c->blocks * c->group + c->tail - c->skip, tokens = region == BLOCKS ? count * c->group : count;
    const i64 column = (region == BLOCKS ? start * c->group : c->blocks * c->group + start) - c->skip;
    const i64 skipped = region == BLOCKS ? least(most(-column, 0), tokens) : 0;
    if (region != FIRST && (skipped == tokens || is_hidden(task, column + skipped, tokens - skipped))) return;

    struct source from[2];
    for (int i = 0; i < 2; i++) {
        const struct side *side = i ? &c->values : &c->keys;
        const struct span *data = region == FIRST ? &side->first : region == BLOCKS ? &side->codes : &side->tail;
        const char *scales = region == BLOCKS ? at(&side->scales, task->batch, task->head, start) : NULL;
        from[i] = (struct source){at(data, task->batch, task->head, start), scales, data->step, side->scales.step, count};
    }
    if (region == BLOCKS) memset(task->scores.data, 0, task->rows * task->scores.stride * sizeof(float));
    multiply(task, &c->keys, task->scores, task->query, from[0]);
    for (i64 row = 0; row < task->rows; row++) {
        float *scores = task->scores.data + row * task->scores.stride;
        if (region != FIRST) {
            for (i64 t = 0; t < skipped; t++) scores[t] = -INFINITY;
            apply_mask(task, row, scores + skipped, column + skipped, tokens - skipped);
        }
        for (i64 i = region == FIRST ? start : 0; i < (region == FIRST ? start + count : c->first); i++) {
            const i64 place = *(const i64 *)at(&c->columns, task->batch, task->head, i);
            const int in_range = 0 <= place && place < length;
            if (region == FIRST && in_range) apply_mask(task, row, scores + i - start, place, 1);
            else if (region == FIRST) scores[i - start] = -INFINITY;
            else if (in_range && column <= place && place < column + tokens) scores[place - column] = -INFINITY;
        }
        soften(task, row, scores, tokens);
    }
    multiply(task, &c->values, task->output, task->scores, from[1]);
}

/* A task's result is its output rows, their maxima and their sums. */
static int run_task(const void *shared, i64 index) {
    const struct job *job = shared;
    const struct call *c = job->call;
    const i64 rows = c->repeats * c->queries, key_dim = c->keys.dim, splits = job->splits;
    const i64 query_stride = padded(key_dim), score_stride = padded(most(TILE, c->group)), stride = padded(c->values.dim);
    const i64 folded_stride = padded(most(key_dim, c->group));
    float *query = zeroed(rows * (query_stride + score_stride) + ROWS * folded_stride);
    if (!query) return 1;
    float *scores = query + rows * query_stride, *result = job->results + index * job->result_size;
    struct task task = {
        c, index / splits / c->heads, index / splits % c->heads, rows,
        {query, query_stride}, {scores, score_stride}, {scores + rows * score_stride, folded_stride}, {result, stride},
        result + rows * stride, result + rows * stride + rows,
    };
    for (i64 row = 0; row < rows; row++) {
        const char *from = at(&c->query, task.batch, task.head * c->repeats + row / c->queries, row % c->queries);
        for (i64 k = 0; k < key_dim; k += WIDTH)
            store(query + row * query_stride + k, load(from, k, key_dim - k, c->query_format) * job->scale);
        task.maximum[row] = -FLT_MAX;
    }
    for (i64 tile = index % splits * job->tiles / splits; tile < (index % splits + 1) * job->tiles / splits; tile++) {
        const int region = tile < job->first_end ? FIRST : tile < job->packed_end ? BLOCKS : TAIL;
        const i64 size = region == BLOCKS ? job->blocks_per_tile : TILE;
        const i64 start = size * (tile - (region == FIRST ? 0 : region == BLOCKS ? job->first_end : job->packed_end));
        const i64 entries = region == FIRST ? c->first : region == BLOCKS ? c->blocks : c->tail;
        run_tile(&task, region, start, least(size, entries - start));
    }
    free(query);
    return 0;
}

static int NAME(attend)(const struct call *c, float scale) {
    const i64 rows = c->repeats * c->queries, heads = c->batch * c->heads, dim = c->values.dim, threads = c->pool.threads;
    const i64 per_tile = most(TILE / c->group, 1), first_end = pieces(c->first, TILE);
    const i64 packed_end = first_end + pieces(c->blocks, per_tile), tiles = packed_end + pieces(c->tail, TILE);
    i64 splits = 1; /* of each head's tiles, so that the threads get equal shares */
    while (heads * splits % threads && heads * splits < 8 * threads && 2 * splits < tiles) splits++;

    const i64 stride = padded(dim), result_size = rows * stride + 2 * padded(rows);
    float *results = zeroed(heads * splits * result_size);
    if (!results) return 1;
    const struct job job = {c, scale, per_tile, first_end, packed_end, tiles, splits, result_size, results};
    const int failed = for_each(c->pool, heads * tiles * rows > 16, (struct loop){run_task, &job, heads * splits});

    for (i64 head = 0; head < heads; head++) for (i64 row = 0; row < rows; row++) {
        const float *first = results + head * splits * result_size, *maxima = first + rows * stride + row;
        float *output = (float *)(intptr_t)c->output + (head * rows + row) * dim, peak = -FLT_MAX, sum = 0;
        for (i64 s = 0; s < splits; s++) peak = fmaxf(peak, maxima[s * result_size]);
        for (i64 s = 0; s < splits; s++) sum += expf(maxima[s * result_size] - peak) * maxima[s * result_size + rows];
        memset(output, 0, dim * sizeof(float));
        for (i64 s = 0; s < splits && sum != 0; s++) { /* a row that sees nothing gets zeros, as in torch */
            const float share = expf(maxima[s * result_size] - peak) / sum;
            for (i64 k = 0; k < dim; k++) output[k] += share * first[s * result_size + row * stride + k];
        }
    }
    free(results);
    return failed;
}
