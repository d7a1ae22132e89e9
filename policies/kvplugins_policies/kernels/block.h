/* A block of `calibrated`, in every instruction set: its header, and a task's room to work on it. See `transform.py`. */
#define BLOCK 128
#define COLUMNS 4         /* of a matrix, multiplied in one pass over the levels */
#define LEVEL_UNIT 16384.f /* the integer that stands for a level of 1 */

/* A coordinate that has bits. */
struct coded { int32_t coordinate, offset, width; float scale; };

struct block {
    i64 count;
    struct coded *coded; /* one of no bits follows the last, so that they can be taken in pairs */
    float *means;        /* of all coordinates */
};

struct workspace {
    struct block block;
    void *windows, *levels;
    /* What each coordinate of a key adds: first to the product of each row's query with the channels that are not
     * rebuilt, which takes `row_columns`; then to each channel that turns. */
    struct matrix columns;
    i64 row_columns;
    /* The same for the coded coordinates of one block, times their scales, as pairs of integers; what an integer
     * stands for in each column; and what the means add. */
    void *factors;
    float *units, *centre;
    struct matrix queries; /* with their channels in the order of the basis */
    struct matrix turned;  /* the same, turned back as the block needs them */
    float *keys, *angles, *sums;
};

INLINE i64 whole_passes(i64 columns) { return pieces(columns, COLUMNS) * COLUMNS; }

/* Returns the memory to free, or NULL. */
static float *make_workspace(struct workspace *w, const struct call *c) {
    const i64 rows = c->repeats * c->queries, dim = most(c->keys.dim, c->values.dim), pairs = c->transform->pairs;
    const i64 channels = whole_passes(2 * pairs);
    w->row_columns = whole_passes(rows);
    const i64 stride = w->columns.stride = pieces(w->row_columns + channels, 16) * 16;
    w->queries.stride = w->turned.stride = padded(c->keys.dim);
    float *coded, *windows, *levels, *factors;
    const struct { float **place; i64 size; } parts[] = {
        {&coded, (dim + 1) * sizeof(struct coded) / sizeof(float)}, {&w->block.means, dim},
        {&windows, c->transform->most_bytes * BLOCK / 2}, {&levels, (dim + 1) * BLOCK / 2},
        {&w->columns.data, c->keys.dim * stride}, {&factors, (c->keys.dim + 1) / 2 * stride},
        {&w->units, stride}, {&w->centre, stride},
        {&w->queries.data, rows * w->queries.stride}, {&w->turned.data, rows * w->turned.stride},
        {&w->keys, channels * BLOCK / 2}, {&w->angles, channels * BLOCK}, {&w->sums, 3 * dim},
    };
    const int count = sizeof parts / sizeof *parts;
    i64 floats = 0;
    for (int i = 0; i < count; i++) floats += padded(parts[i].size);
    float *memory = zeroed(floats), *next = memory;
    if (!memory) return NULL;
    for (int i = 0; i < count; next += padded(parts[i++].size)) *parts[i].place = next;
    w->block.coded = (struct coded *)coded, w->windows = windows, w->levels = levels, w->factors = factors;
    return memory;
}

INLINE float from_bfloat16(uint16_t bits) {
    const union { uint32_t bits; float number; } wide = {(uint32_t)bits << 16};
    return wide.number;
}

/* What turns an index of some width into its level, each as a pair of 16-bit numbers. With u = index * step + start,
 * in units of 2**-15, the level is u * (linear + cubic * u * u). See `trellis.py`, whose t is u / REACH. */
struct curve { uint32_t mask, step, start, linear, cubic; };
#define TWICE(x) ((uint32_t)(uint16_t)(int32_t)(x) * 0x10001u)
#define REACH(w) (1 - 0.5 / (1 << w))
#define CURVE(w) { \
    TWICE((2 << w) - 2), TWICE(1 << (15 - w)), TWICE((1 << (14 - w)) - 32768), \
    TWICE(LEVEL_UNIT * 4 / 7 / REACH(w) + 0.5), TWICE(LEVEL_UNIT * 3 / 7 / (REACH(w) * REACH(w) * REACH(w)) + 0.5)}
static const struct curve curves[8] = {{0}, CURVE(1), CURVE(2), CURVE(3), CURVE(4), CURVE(5), CURVE(6), CURVE(7)};
