/* From a tile's scores to its weights: the cap, the mask and the running softmax. */
#define mask_row NAME(mask_row)
#define apply_mask NAME(apply_mask)
#define hides NAME(hides)
#define is_hidden NAME(is_hidden)
#define may_skip_hidden NAME(may_skip_hidden)
#define mask_first_tokens NAME(mask_first_tokens)
#define mask_columns NAME(mask_columns)
#define apply_softcap NAME(apply_softcap)
#define cap_and_mask NAME(cap_and_mask)
#define raise_maximum NAME(raise_maximum)
#define soften NAME(soften)

INLINE const char *mask_row(const struct task *task, i64 row) {
    return at_query(task->call, task->call->mask, task->batch, task->head, row);
}

/* Apply one row's mask to `count` scores that start at `column`. */
INLINE void apply_mask(const struct task *task, i64 row, float *scores, i64 column, i64 count) {
    if (!task->call->mask) return;
    const char *mask = mask_row(task, row);
    const i64 format = task->call->mask_format;
    if (format == BOOLEAN && !memchr(mask + column, 0, count)) return;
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

/* Cap and mask `count` scores that start at `column`. Negative columns are the skipped tokens. */
INLINE void cap_and_mask(const struct task *task, i64 row, float *scores, i64 column, i64 count) {
    const i64 skipped = least(most(-column, 0), count);
    if (task->call->softcap) apply_softcap(scores, count, task->call->softcap);
    for (i64 t = 0; t < skipped; t++) scores[t] = -INFINITY;
    mask_columns(task, row, scores + skipped, column + skipped, count - skipped);
}

/* Make a row's maximum at least `peak`, and rescale what it has summed so far. */
INLINE void raise_maximum(struct task *task, i64 row, float peak) {
    if (peak <= task->maximum[row]) return;
    const vec decay = vexp(splat(task->maximum[row] - peak));
    float *output = row_of(task->output, row);
    for (i64 k = 0; k < task->call->values.dim; k += WIDTH) store(output + k, load(output, k, WIDTH, FLOAT32) * decay);
    task->sum[row] *= decay[0];
    task->maximum[row] = peak;
}

/* Turn a row's scores into weights. */
static void soften(struct task *task, i64 row, float *scores, i64 count) {
    store(scores + count, splat(-INFINITY));
    vec peaks = splat(task->maximum[row]), sums = {0};
    for (i64 t = 0; t < count; t += WIDTH) peaks = vmax(load(scores, t, WIDTH, FLOAT32), peaks);
    const float peak = largest_lane(peaks);
    raise_maximum(task, row, peak);
    for (i64 t = 0; t < count; t += WIDTH) {
        const vec weights = vexp(load(scores, t, WIDTH, FLOAT32) - peak);
        store(scores + t, weights);
        sums += weights;
    }
    task->sum[row] += total(sums);
}
