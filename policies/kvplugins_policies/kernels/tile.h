/* One tile of a task: its scores, their softmax, and the sum of its values. */
#define run_tile NAME(run_tile)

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
    if (is_sealed && (task->has_rough_keys || task->has_rough_values)) {
        for (i64 row = 0; row < task->rows; row += ROWS) run_few_rows(task, row, &keys, &values, column);
        return;
    }
    if (is_sealed && c->transform) transform_scores(task, &keys);
    else multiply(task, &c->keys, task->scores, task->query, &keys);
    for (i64 row = 0; row < task->rows; row++) {
        float *scores = task->scores.data + row * task->scores.stride;
        if (is_first) {
            if (c->softcap) apply_softcap(scores, tokens, c->softcap);
            mask_first_tokens(task, row, scores, start, count);
        } else cap_and_mask(task, row, scores, column, tokens);
        soften(task, row, scores, tokens);
    }
    if (is_sealed && c->transform) transform_values(task, &values);
    else multiply(task, &c->values, task->output, task->scores, &values);
}
