/* What the kernels are called with. `abi.py` declares the same structs, field for field. */
typedef int64_t i64;
enum { FLOAT32, BFLOAT16, FLOAT16, BOOLEAN };

/* `parallel` is the address of the function that `system.h` names, in the OpenMP runtime that torch loaded. Calling that
 * shares torch's threads, and needs no OpenMP from the compiler. It may be 0 if `threads` is 1. */
struct pool { i64 threads, parallel; };

/* A tensor's address, and its strides in bytes along its first three axes. Later axes are dense. Others point to a span,
 * or hold NULL for a tensor that is absent: ctypes sets a pointer several times faster than a nested struct. */
struct span { i64 address, row, head, step; };

/* A run of entries: packed blocks if it has scales, else exact tokens. */
struct segment {
    i64 entries;
    const i64 *rows; /* the stored row that each row of the batch reads; NULL if each reads its own */
    const struct span *keys, *values, *key_scales, *value_scales;
    const i64 *starts; /* `[stored rows, heads]` if uneven heads lie in one stored head, of `stored` entries; else NULL */
    i64 stored;
    /* Under a transform, `keys` and `values` point to a span for each head, and the scales are the headers. */
    const struct span *runs;
    i64 run_count;
};

/* Segments of one kind, which have `entries` in all. */
struct region { const struct segment *segments; i64 entries; };

/* How keys or values are stored: `bits` in packed blocks, and `format` in exact tokens. */
struct side { i64 dim, bits, format; };

/* The tables of `calibrated`. `transform.py` and `turning.py` give their shapes. */
struct coder { const float *basis, *mean; const i64 *bytes; };
struct transform {
    struct coder keys, values;
    i64 most_bytes, pairs, fast_pairs;
    const i64 *channels; /* in the order of the columns of `keys.basis`: pair after pair, then those that do not turn */
    const uint32_t *rates;
    const float *within_block;
};

struct call {
    struct pool pool;
    i64 batch, heads, repeats, queries, length, group, skip;
    float scale, softcap; /* 0 for no cap */
    struct side keys, values;
    struct region first, sealed, exact;
    const struct span *query, *mask, *sinks, *first_columns;
    i64 query_format, mask_format, sink_format;
    float *output;
    const struct transform *transform; /* NULL unless the sealed blocks are those of `calibrated` */
};

struct quantization { struct pool pool; i64 blocks, depth, lanes, bits, group, rounds, input, codes, scales; };

struct fitting {
    struct pool pool;
    i64 blocks, blocks_per_head, heads, dim, bytes;
    const float *input, *mean;
    const uint8_t *usable;
    const i64 *head_bytes;
    float errors[8], reach[8], follows_largest[8];
    uint16_t *headers;
    uint8_t *codes;
};
