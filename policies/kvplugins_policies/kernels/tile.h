/* One tile of a task: its scores, their cap and mask, the running softmax, and the sum of its values. */
#define mask_row NAME(mask_row)
#define apply_mask NAME(apply_mask)
#define hides NAME(hides)
#define is_hidden NAME(is_hidden)
#define may_skip_hidden NAME(may_skip_hidden)
#define mask_first_tokens NAME(mask_first_tokens)
#define mask_columns NAME(mask_columns)
#define apply_softcap NAME(apply_softcap)
#define soften NAME(soften)
#define run_tile NAME(run_tile)

INLINE const char *mask_row(const struct task *task, i64 row) {
    return at_query(task->call, task->call->mask, task->batch, task->head, row);
}

/* Apply one row's mask to `count` scores that start at `column`. */
INLINE void apply_mask(const struct task *task, i64 row, float *scores, i64 column, i64 count) {
    if (!task->call->mask) return;
    const char *mask = mask_row(task, row);
    const i64 format = task->call->mask_format;
    for (i64 t = 0; t < count; t += WIDTH) {
        const i64 lanes = least(count - t, WIDTH);
        const vec x = load(scores, t, WIDTH, FLOAT32);
        if (format == BOOLEAN) {
            const ivec hidden = (load_bytes((const uint8_t *)mask + column + t, lanes) == 0) & first_lanes(lanes);
            store(scores + t, choose(hidden, splat(-INFINITY), x));
        } else store(scores + t, x + load(mask, column + t, lanes, format));
    }
}

/* Whether one row's mask hides all these columns. An additive mask hides with -inf or its lowest number. */
static int hides(const struct task *task, i64 row, i64 column, i64 count) {
    const char *mask = mask_row(task, row);
    const i64 format = task->call->mask_format;
    if (format == BOOLEAN) return !memchr(mask + column, 1, count);
    const float lowest = format == FLOAT16 ? -65504.f : -0x1.fep127f; /* of float16 and bfloat16 */
    for (i64 t = 0; t < count; t += WIDTH) {
        const ivec hidden = load(mask, column + t, count - t, format) <= lowest;
        if (any(~hidden & first_lanes(count - t))) return 0;
    }
    return 1;
}

/* A row that an additive mask hides entirely still weighs its columns, as in eager attention. */
INLINE int may_skip_hidden(const struct task *task) {
    if (!task->call->mask) return 0;
    if (task->call->mask_format == BOOLEAN) return 1;
    for (i64 row = 0; row < task->rows; row++)
        if (hides(task, row, 0, task->call->length)) return 0;
    return 1;
}

/* Whether these columns count for no row, as with padding and passed windows. */
INLINE int is_hidden(const struct task *task, i64 column, i64 count) {
    if (!task->skips_hidden) return 0;
    for (i64 row = 0; row < task->rows; row++)
        if (!hides(task, row, column, count)) return 0;
    return 1;
}

/* Each first token takes the mask of the column that it replaces. Without such a column, it is hidden. */
INLINE void mask_first_tokens(const struct task *task, i64 row, float *scores, i64 start, i64 count) {
    const struct call *c = task->call;
    for (i64 i = 0; i < count; i++) {
        const i64 place = *(const i64 *)at(c->first_columns, task->batch, task->head, start + i);
        if (0 <= place && place < c->length) apply_mask(task, row, scores + i, place, 1);
        else scores[i] = -INFINITY;
    }
}

/* Mask `count` scores that start at `column`, and hide those that a first token replaces. */
INLINE void mask_columns(const struct task *task, i64 row, float *scores, i64 column, i64 count) {
    const struct call *c = task->call;
    apply_mask(task, row, scores, column, count);
    for (i64 i = 0; i < c->first.entries; i++) {
        const i64 place = *(const i64 *)at(c->first_columns, task->batch, task->head, i);
        if (column <= place && place < column + count) scores[place - column] = -INFINITY;
    }
}

INLINE void apply_softcap(float *scores, i64 count, float cap) {
    const float inverse = 1 / cap;
    for (i64 t = 0; t < count; t += WIDTH) store(scores + t, cap * vtanh(load(scores, t, WIDTH, FLOAT32) * inverse));
}

/* Turn a row's scores into weights, and rescale what it has summed so far. */
INLINE void soften(struct task *task, i64 row, float *scores, i64 count) {
    store(scores + count, splat(-INFINITY));
    vec peaks = splat(task->maximum[row]), sums = {0};
    for (i64 t = 0; t < count; t += WIDTH) peaks = vmax(load(scores, t, WIDTH, FLOAT32), peaks);
    const float peak = largest_lane(peaks);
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

/* Attend to entries `start` to `start + count` of a region. */
static void run_tile(struct task *task, const struct region *region, i64 start, i64 count) {
    const struct call *c = task->call;
    const int is_first = region == &c->first, is_sealed = region == &c->sealed;
    const i64 tokens = is_sealed ? count * c->group : count;
    const i64 column = (is_sealed ? start * c->group : c->sealed.entries * c->group + start) - c->skip;
    const i64 skipped = is_sealed ? least(most(-column, 0), tokens) : 0;
    if (!is_first && (skipped == tokens || is_hidden(task, column + skipped, tokens - skipped))) return;

    struct source keys, values;
    locate(task, region, start, count, &keys, &values);
    if (is_sealed) memset(task->scores.data, 0, task->rows * task->scores.stride * sizeof(float));
    if (is_sealed && c->transform) transform_scores(task, &keys);
    else multiply(task, &c->keys, task->scores, task->query, &keys);
    for (i64 row = 0; row < task->rows; row++) {
        float *scores = task->scores.data + row * task->scores.stride;
        if (c->softcap) apply_softcap(scores, tokens, c->softcap);
        for (i64 t = 0; t < skipped; t++) scores[t] = -INFINITY;
        if (is_first) mask_first_tokens(task, row, scores, start, count);
        else mask_columns(task, row, scores + skipped, column + skipped, tokens - skipped);
        soften(task, row, scores, tokens);
    }
    if (is_sealed && c->transform) transform_values(task, &values);
    else multiply(task, &c->values, task->output, task->scores, &values);
}
