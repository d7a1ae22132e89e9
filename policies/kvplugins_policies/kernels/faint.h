/* A tile of `kivi` in a long context. Most blocks there are faint: none of their tokens has LOUD_SHARE of the weight
 * that a row has summed so far. Those are multiplied in 8-bit integers, and the loud ones in floats.
 *
 * Rough scores tell which blocks are loud, and these are scored again. A set of blocks has bit `i` for block `i`. */
#define may_be_rough NAME(may_be_rough)
#define log_from_below NAME(log_from_below)
#define slab_peaks NAME(slab_peaks)
#define loud_blocks NAME(loud_blocks)
#define block_of NAME(block_of)
#define score_again NAME(score_again)
#define soften_roughly NAME(soften_roughly)
#define weigh_blocks NAME(weigh_blocks)
#define run_few_rows NAME(run_few_rows)

/* A build may set these, to measure what the integers cost in accuracy. */
#ifndef LOUD_SHARE
#define LOUD_SHARE (1.f / 32)
#endif
#ifndef LONG_CONTEXT
#define LONG_CONTEXT 2048 /* sealed tokens; with fewer, attention is a small part of a step, and stays in floats */
#endif

INLINE int may_be_rough(const struct call *c, const struct side *side) {
    return c->sealed.entries * c->group >= LONG_CONTEXT && has_slabs(c, side);
}

/* At most 0.06 below the logarithm of `x`, which a float's bits nearly are. For 0, it is -88. */
INLINE float log_from_below(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return (bits * 0x1p-23f - 127) * 0.6931472f;
}

/* The largest of `count` scores, in some lane. The count is a multiple of SLAB. */
INLINE vec slab_peaks(const float *scores, i64 count) {
    vec peaks = splat(-INFINITY);
    for (i64 t = 0; t < count; t += SLAB)
        UNROLLED for (int v = 0; v < SLAB; v += WIDTH) peaks = vmax(load(scores, t + v, WIDTH, FLOAT32), peaks);
    return peaks;
}

/* The blocks that are loud for one row, whose largest score is `peak`. */
INLINE int loud_blocks(const struct task *task, i64 row, float peak, i64 blocks) {
    const float limit = task->maximum[row] + log_from_below(LOUD_SHARE * task->sum[row]);
    if (peak < limit) return 0;
    const i64 group = task->call->group;
    int loud = 0;
    for (i64 i = 0; i < blocks; i++)
        if (any(slab_peaks(row_of(task->scores, row) + i * group, group) >= limit)) loud |= 1 << i;
    return loud;
}

/* Make `one` the source of a single block. */
INLINE const struct source *block_of(struct source *one, const struct source *all, i64 block) {
    one->count = 1, one->is_packed = 1, one->data[0] = all->data[block], one->scales[0] = all->scales[block];
    return one;
}

/* Replace the rough scores of one block by those of floats. `column` is that of the tile's first token. */
INLINE void score_again(const struct task *task, i64 first_row, i64 rows, const struct source *keys, i64 block, i64 column) {
    const i64 group = task->call->group;
    const struct matrix scores = {row_of(task->scores, first_row) + block * group, task->scores.stride};
    struct source one;
    for (i64 r = 0; r < rows; r++) memset(row_of(scores, r), 0, group * sizeof(float));
    multiply_few(task, rows, &task->call->keys, scores, from_row(task->query, first_row), block_of(&one, keys, block));
    for (i64 r = 0; r < rows; r++) cap_and_mask(task, first_row + r, row_of(scores, r), column + block * group, group);
}

/* `soften` for a tile that is all faint, and whose largest score is `peak`. */
INLINE void soften_roughly(struct task *task, i64 row, float peak, i64 count) {
    raise_maximum(task, row, peak);
    const float maximum = task->maximum[row];
    float *scores = row_of(task->scores, row);
    vec sums = {0};
    for (i64 t = 0; t < count; t += SLAB) UNROLLED for (int v = 0; v < SLAB; v += WIDTH) {
        const vec weights = rough_exp(load(scores, t + v, WIDTH, FLOAT32) - maximum);
        store(scores + t + v, weights);
        sums += weights;
    }
    task->sum[row] += total(sums);
}

/* Add the weighted values to the output: the faint blocks in integers if they can be, and the others in floats. */
INLINE void weigh_blocks(const struct task *task, i64 first_row, i64 rows, const struct source *values, int loud) {
    const struct call *c = task->call;
    const struct matrix weights = from_row(task->scores, first_row), output = from_row(task->output, first_row);
    const int all = (1 << values->count) - 1;
    int in_floats = all;
    if (task->has_rough_values && loud != all) {
        struct plan plan;
        plan_stacks(&plan, c, 0, output, weights, values, loud);
        if (multiply_roughly(rows, &plan)) in_floats = loud;
    }
    struct source one;
    for (i64 i = 0; i < values->count; i++) {
        const struct matrix block_weights = {weights.data + i * c->group, weights.stride};
        if (in_floats >> i & 1) multiply_few(task, rows, &c->values, output, block_weights, block_of(&one, values, i));
    }
}

/* Attend to a tile for at most ROWS rows, whose scores start as zeros. `column` is that of its first token. */
static __attribute__((noinline)) void run_few_rows(struct task *task, i64 first_row, const struct source *keys,
                                                   const struct source *values, i64 column) {
    const struct call *c = task->call;
    const i64 rows = least(task->rows - first_row, ROWS), blocks = keys->count, tokens = blocks * c->group;
    const struct matrix query = from_row(task->query, first_row), scores = from_row(task->scores, first_row);
    char *expects_faint = task->expects_faint + first_row / ROWS;

    int is_rough = task->has_rough_keys && *expects_faint;
    if (is_rough) {
        struct plan plan;
        plan_stacks(&plan, c, 1, scores, query, keys, 0);
        is_rough = multiply_roughly(rows, &plan);
    }
    if (!is_rough) multiply_few(task, rows, &c->keys, scores, query, keys);

    float peaks[ROWS];
    for (i64 r = 0; r < rows; r++) {
        cap_and_mask(task, first_row + r, row_of(scores, r), column, tokens);
        peaks[r] = largest_lane(slab_peaks(row_of(scores, r), tokens));
    }
    int loud = 0;
    for (i64 r = 0; r < rows; r++) loud |= loud_blocks(task, first_row + r, peaks[r], blocks);
    *expects_faint = 2 * __builtin_popcount(loud) <= blocks;
    for (i64 i = 0; i < blocks; i++)
        if (is_rough && loud >> i & 1) score_again(task, first_row, rows, keys, i, column);

    for (i64 r = 0; r < rows; r++) {
        if (loud) soften(task, first_row + r, row_of(scores, r), tokens);
        else soften_roughly(task, first_row + r, peaks[r], tokens);
    }
    weigh_blocks(task, first_row, rows, values, loud);
}
