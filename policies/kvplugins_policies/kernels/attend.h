/* Attention of a few query rows over first tokens, sealed blocks and exact tokens.
 *
 * The columns are cut into tiles, and each head's tiles are split among tasks. A task keeps a running softmax over its
 * tiles, and the tasks of a head are merged by log-sum-exp. Tiles and splits follow from the call's sizes alone. */
#define run_task NAME(run_task)
#define merge_row NAME(merge_row)

/* A task's result is its output rows, their maxima and their sums. */
static int run_task(const void *shared, i64 index) {
    const struct job *job = shared;
    const struct call *c = job->call;
    /* Batch rows come one after the other, so that the tokens they share are still in the processor's cache. */
    const i64 batch = index % c->batch, split = index / c->batch % job->splits, head = index / c->batch / job->splits;
    const i64 rows = c->repeats * c->queries, key_dim = c->keys.dim;
    const i64 query_stride = padded(key_dim), score_stride = padded(most(TILE, c->group));
    const i64 folded_stride = padded(most(key_dim, c->group)), output_stride = padded(c->values.dim);
    float *query = zeroed(rows * (query_stride + score_stride) + ROWS * folded_stride + rows);
    if (!query) return 1;
    float *scores = query + rows * query_stride;
    float *result = job->results + ((batch * c->heads + head) * job->splits + split) * job->result_size;
    struct task task = {
        .call = c, .batch = batch, .head = head, .rows = rows,
        .query = {query, query_stride},
        .scores = {scores, score_stride},
        .folded = {scores + rows * score_stride, folded_stride},
        .output = {result, output_stride},
        .maximum = result + rows * output_stride,
        .sum = result + rows * output_stride + rows,
        .expects_faint = (char *)(scores + rows * score_stride + ROWS * folded_stride),
    };
    task.has_rough_keys = may_be_rough(c, &c->keys), task.has_rough_values = may_be_rough(c, &c->values);
    task.skips_hidden = may_skip_hidden(&task);
    for (i64 row = 0; row < rows; row++) {
        const char *from = at_query(c, c->query, batch, head, row);
        for (i64 k = 0; k < key_dim; k += WIDTH)
            store(query + row * query_stride + k, load(from, k, key_dim - k, c->query_format) * c->scale);
        task.maximum[row] = -FLT_MAX;
    }
    struct workspace workspace;
    float *room = NULL;
    if (c->transform && c->sealed.entries) {
        if (!(room = make_workspace(task.workspace = &workspace, c))) return free_aligned(query), 1;
        prepare_queries(&task);
    }
    for (i64 tile = split * job->tiles / job->splits; tile < (split + 1) * job->tiles / job->splits; tile++) {
        const struct region *region = &c->first;
        i64 size = TILE, tiles_before = 0;
        if (tile >= job->sealed_end) region = &c->exact, tiles_before = job->sealed_end;
        else if (tile >= job->first_end) region = &c->sealed, tiles_before = job->first_end, size = job->blocks_per_tile;
        const i64 start = (tile - tiles_before) * size;
        run_tile(&task, region, start, least(size, region->entries - start));
    }
    free_aligned(room), free_aligned(query);
    return 0;
}

/* Write one row of the output from the results of its head's tasks. Its sink joins the sum, and brings no value. */
INLINE void merge_row(const struct job *job, i64 batch, i64 head, i64 row) {
    const struct call *c = job->call;
    const i64 rows = c->repeats * c->queries, dim = c->values.dim, stride = padded(dim), size = job->result_size;
    const float *results = job->results + (batch * c->heads + head) * job->splits * size;
    const float *partials = results + row * stride, *maxima = results + rows * stride + row, *sums = maxima + rows;
    float sink = -INFINITY;
    if (c->sinks) sink = load(at_query(c, c->sinks, batch, head, row), 0, 1, c->sink_format)[0];

    float peak = sink;
    for (i64 s = 0; s < job->splits; s++) peak = fmaxf(peak, maxima[s * size]);
    float sum = c->sinks ? expf(sink - peak) : 0;
    for (i64 s = 0; s < job->splits; s++) sum += expf(maxima[s * size] - peak) * sums[s * size];
    float *output = memset(c->output + ((batch * c->heads + head) * rows + row) * dim, 0, dim * sizeof(float));
    if (sum == 0) return; /* a row that sees nothing gets zeros, as in torch */
    for (i64 s = 0; s < job->splits; s++) {
        const float share = expf(maxima[s * size] - peak) / sum;
        for (i64 k = 0; k < dim; k++) output[k] += share * partials[s * size + k];
    }
}

static int NAME(attend)(const struct call *c) {
    const i64 rows = c->repeats * c->queries, heads = c->batch * c->heads, threads = c->pool.threads;
    struct job job = {.call = c, .blocks_per_tile = most(TILE / c->group, 1), .splits = 1};
    job.first_end = pieces(c->first.entries, TILE);
    job.sealed_end = job.first_end + pieces(c->sealed.entries, job.blocks_per_tile);
    job.tiles = job.sealed_end + pieces(c->exact.entries, TILE);
    /* Split each head's tiles until the threads get equal shares. */
    while (heads * job.splits % threads && heads * job.splits < 8 * threads && 2 * job.splits < job.tiles) job.splits++;
    /* Under a transform, heads differ in their work, so threads need more and smaller shares. */
    while (c->transform && threads > 1 && heads * job.splits < 6 * threads && 8 * job.splits < job.tiles) job.splits++;

    job.result_size = rows * padded(c->values.dim) + 2 * padded(rows);
    job.results = zeroed(heads * job.splits * job.result_size);
    if (!job.results) return 1;
    const int failed = for_each(c->pool, heads * job.tiles * rows > 16, (struct loop){run_task, &job, heads * job.splits});
    for (i64 batch = 0; batch < c->batch; batch++)
        for (i64 head = 0; head < c->heads; head++)
            for (i64 row = 0; row < rows; row++) merge_row(&job, batch, head, row);
    free_aligned(job.results);
    return failed;
}
