/* What attention works on, in every instruction set: a task, and the entries of one of its tiles. */
#define TILE 128   /* tokens between two softmax updates */
#define ROWS 4     /* query rows that share one pass over the data; their sums stay in registers */
#define AHEAD 2048 /* bytes to prefetch */

INLINE i64 padded(i64 floats) { return (pieces(floats, 16) + 1) * 16; }
INLINE float *zeroed(i64 floats) {
    float *memory = allocate_aligned(padded(floats) * sizeof(float));
    return memory ? memset(memory, 0, padded(floats) * sizeof(float)) : NULL;
}

/* Row `r` of a matrix starts at `data + r * stride`. Rows have WIDTH spare floats, so stores need no bounds. */
struct matrix { float *data; i64 stride; };
INLINE float *row_of(struct matrix m, i64 row) { return m.data + row * m.stride; }
INLINE struct matrix from_row(struct matrix m, i64 row) { return (struct matrix){row_of(m, row), m.stride}; }

/* One stored head of one batch row, over a range of tiles. Its rows are the queries of all heads that share it. */
struct task {
    const struct call *call;
    i64 batch, head, rows;
    int skips_hidden; /* whether it may leave out the tiles that the mask hides */
    struct matrix query, scores, folded, output;
    float *maximum, *sum;
    int has_rough_keys, has_rough_values; /* whether faint blocks are multiplied in integers */
    char *expects_faint;                  /* for every ROWS rows: whether at least half of their last tile was faint */
    struct workspace *workspace; /* under a transform */
};

/* Where a tensor of `[batch, query heads, queries, ...]` has one of the rows that share a stored head. */
INLINE const char *at_query(const struct call *c, const struct span *span, i64 batch, i64 head, i64 row) {
    return at(span, batch, head * c->repeats + row / c->queries, row % c->queries);
}

/* A tile's keys or values: the address of each exact token, or of each block's codes and scales. The arithmetic sees
 * only this, so no bit of the result depends on where segments end, or on which rows share them. */
struct source {
    i64 count;
    int is_packed;
    const char *data[TILE], *scales[TILE];
    const int32_t *runs; /* under a transform, where a tile is one block */
    i64 run_count;
};

INLINE i64 stored_row(const struct task *task, const struct segment *segment) {
    return segment->rows ? segment->rows[task->batch] : task->batch;
}

/* Entries `start` to `start + count` of one of a segment's tensors. Those that an uneven head lacks, which the mask
 * hides, get the address of one that is there. */
INLINE void list_entries(const char **addresses, const struct task *task, const struct segment *segment,
                         const struct span *span, i64 start, i64 count) {
    const i64 row = stored_row(task, segment);
    if (segment->starts) {
        start += segment->starts[row * task->call->heads + task->head];
        for (i64 i = 0; i < count; i++) addresses[i] = at(span, row, 0, least(most(start + i, 0), segment->stored - 1));
        return;
    }
    const char *entry = at(span, row, task->head, start);
    for (i64 i = 0, step = span->step; i < count; i++, entry += step) addresses[i] = entry;
}

/* Find entries `start` to `start + count` of a region. */
INLINE void locate(const struct task *task, const struct region *region, i64 start, i64 count, struct source *keys,
                   struct source *values) {
    const int is_packed = region == &task->call->sealed;
    keys->count = values->count = count;
    keys->is_packed = values->is_packed = is_packed;
    const struct segment *segment = region->segments;
    while (start >= segment->entries) start -= segment++->entries;
    for (i64 found = 0; found < count; segment++, start = 0) {
        const i64 here = least(segment->entries - start, count - found);
        if (is_packed && task->call->transform) {
            const i64 row = stored_row(task, segment);
            keys->data[0] = at(segment->keys + task->head, row, 0, start);
            values->data[0] = at(segment->values + task->head, row, 0, start);
            keys->runs = segment->runs ? (const int32_t *)at(segment->runs, row, task->head, start) : NULL;
            keys->run_count = segment->run_count;
        } else {
            list_entries(keys->data + found, task, segment, segment->keys, start, here);
            list_entries(values->data + found, task, segment, segment->values, start, here);
        }
        if (is_packed) {
            list_entries(keys->scales + found, task, segment, segment->key_scales, start, here);
            list_entries(values->scales + found, task, segment, segment->value_scales, start, here);
        }
        found += here;
    }
}

/* What the tasks of a call share. Tiles run through the first tokens, the sealed blocks and the exact tokens. */
struct job {
    const struct call *call;
    i64 blocks_per_tile, first_end, sealed_end, tiles, splits, result_size;
    float *results; /* `[batch, heads, splits, result_size]` */
};
