/* A block of `calibrated`, in every instruction set: its header, and a task's room to work on it. See `transform.py`. */
#define BLOCK 128
#define STRIP (4 * WIDTH) /* tokens that are unpacked at once */
#define MAX_STRIP 64
#define CHANNELS 4 /* of keys, rebuilt in one pass over the levels */

/* A coordinate that has bits. Its level is t * (linear + cubic * t * t), where t = index * step - 1. */
struct coded { int32_t coordinate, byte, shift, mask; float step, linear, cubic; };

struct block {
    i64 count;
    struct coded *coded;
    float *means; /* of all coordinates */
};

struct workspace {
    struct block block;
    float *windows, *levels;
    float *still;   /* `[rows, dim]`: the product of each coordinate with the channels of a query that do not turn */
    float *turning; /* `[rows, channels]`: the others, as pairs */
    float *turned;  /* the same, turned back by the block's first position */
    float *basis, *centre, *keys, *angles, *sums;
};

/* Channels that turn, with zeros up to a whole number of passes. */
INLINE i64 turning_channels(const struct transform *t) { return pieces(2 * t->pairs, CHANNELS) * CHANNELS; }

/* Returns the memory to free, or NULL. */
static float *make_workspace(struct workspace *w, const struct call *c) {
    const i64 rows = c->repeats * c->queries, dim = most(c->keys.dim, c->values.dim);
    const i64 channels = turning_channels(c->transform);
    float *coded;
    const struct { float **place; i64 size; } parts[] = {
        {&coded, dim * sizeof(struct coded) / sizeof(float)}, {&w->block.means, dim},
        {&w->windows, c->transform->most_bytes * BLOCK}, {&w->levels, dim * BLOCK},
        {&w->still, rows * dim}, {&w->turning, rows * channels}, {&w->turned, rows * channels},
        {&w->basis, c->keys.dim * channels}, {&w->centre, channels}, {&w->keys, channels * MAX_STRIP},
        {&w->angles, channels * BLOCK}, {&w->sums, dim},
    };
    const int count = sizeof parts / sizeof *parts;
    i64 floats = 0;
    for (int i = 0; i < count; i++) floats += padded(parts[i].size);
    float *memory = zeroed(floats), *next = memory;
    for (int i = 0; memory && i < count; next += padded(parts[i++].size)) *parts[i].place = next;
    if (memory) w->block.coded = (struct coded *)coded;
    return memory;
}

INLINE float from_bfloat16(uint16_t bits) {
    const union { uint32_t bits; float number; } wide = {(uint32_t)bits << 16};
    return wide.number;
}

INLINE float magnitude_of(int notch) {
    static const float quarters[4] = {1, 0.840896415f, 0.707106781f, 0.594603558f};
    return quarters[notch & 3] * from_bfloat16((127 - (notch >> 2)) << 7);
}

/* A header from a file may ask for more bits than the block has. Those read its last byte again. */
INLINE void read_header(struct block *block, const uint16_t *header, const float *usual_mean, i64 dim, i64 bytes) {
    static const float steps[8] = {0, 1 / 1.5f, 1 / 3.5f, 1 / 7.5f, 1 / 15.5f, 1 / 31.5f, 1 / 63.5f, 1 / 127.5f};
    const float share = from_bfloat16(header[dim]), top = from_bfloat16(header[dim + 1]);
    __builtin_prefetch(header + dim + 2), __builtin_prefetch(header + dim + 34), __builtin_prefetch(header + dim + 66);
    i64 count = 0, offset = 0;
    for (i64 c = 0; c < dim; c++) {
        const int width = header[c] & 7, mean_notch = header[c] >> 9 & 63;
        const float scale = top * magnitude_of(header[c] >> 3 & 63);
        const int sign = (mean_notch < 63) * (1 - 2 * (header[c] >> 15));
        block->means[c] = share * usual_mean[c] + top * magnitude_of(mean_notch) * sign;
        block->coded[count] = (struct coded){
            c, least(offset / 8, bytes - 1), offset % 8, (2 << width) - 2, steps[width], scale * (4.f / 7), scale * (3.f / 7),
        };
        count += width > 0, offset += width;
    }
    block->count = count;
}
