/* The two products of attention over one tile: keys turn queries into scores, and values turn weights into output. */
#define packed_lanes NAME(packed_lanes)
#define packed_rows NAME(packed_rows)
#define prefetch NAME(prefetch)
#define exact_scores NAME(exact_scores)
#define exact_values NAME(exact_values)
#define multiply_as NAME(multiply_as)
#define multiply_few NAME(multiply_few)
#define multiply NAME(multiply)

/* The inner loop of `packed_rows`, for `vectors` whole vectors of lanes that start at `lane`. */
INLINE void packed_lanes(const int rows, const int bits, const int vectors, struct matrix out, i64 lane,
                         struct matrix folded, const vec *bias, const uint8_t *codes, i64 depth, i64 lanes) {
    const int per_byte = 8 / bits;
    vec sums[ROWS][4];
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = bias[r];
    const uint8_t *bytes = codes + lane;
    for (i64 k = 0; k < depth; k += per_byte, bytes += lanes) {
        __builtin_prefetch(bytes + AHEAD);
        ivec packed[4];
        UNROLLED for (int v = 0; v < vectors; v++) packed[v] = load_bytes(bytes + v * WIDTH, WIDTH);
        UNROLLED for (int i = 0; i < per_byte; i++) {
            const int keep = i + 1 < per_byte ? (1 << bits) - 1 : -1;
            vec code[4];
            UNROLLED for (int v = 0; v < vectors; v++)
                code[v] = __builtin_convertvector(packed[v] >> (i * bits) & keep, vec);
            UNROLLED for (int r = 0; r < rows; r++) {
                const float x = folded.data[r * folded.stride + k + i];
                UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += x * code[v];
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)
        add_to(out.data + r * out.stride + lane + v * WIDTH, sums[r][v]);
}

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
        if (rows == 1) /* it needs more sums to keep the multipliers busy */
            for (; lane + 4 * WIDTH <= end; lane += 4 * WIDTH)
                packed_lanes(rows, bits, 4, out, lane, folded, bias, codes, depth, lanes);
        for (; lane + 2 * WIDTH <= end; lane += 2 * WIDTH)
            packed_lanes(rows, bits, 2, out, lane, folded, bias, codes, depth, lanes);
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

/* Fetch what lies AHEAD of `count` numbers of a token, once for each cache line. */
INLINE void prefetch(const char *token, i64 index, i64 count, const int format) {
    const i64 size = format == FLOAT32 ? 4 : 2;
    for (i64 byte = 0; byte < count * size; byte += 64) __builtin_prefetch(token + AHEAD + index * size + byte);
}

/* out[r][t] = in[r] . keys[t]. The lanes of WIDTH tokens' products are summed together, by folding pairs. */
INLINE void exact_scores(const int rows, const int format, struct matrix out, struct matrix in, const struct source *keys,
                         i64 dim) {
    for (i64 t = 0; t < keys->count; t += WIDTH) {
        vec pairs[ROWS][WIDTH / 2];
        for (int i = 0; i < WIDTH / 2; i++) {
            const char *even = keys->data[least(t + 2 * i, keys->count - 1)];
            const char *odd = keys->data[least(t + 2 * i + 1, keys->count - 1)];
            vec sums[ROWS][2] = {0};
            i64 k = 0;
#define DOT(vectors, lanes) { \
                prefetch(even, k, vectors * WIDTH, format), prefetch(odd, k, vectors * WIDTH, format); \
                UNROLLED for (int v = 0; v < vectors; v++) { \
                    const vec a = load(even, k + v * WIDTH, lanes, format), b = load(odd, k + v * WIDTH, lanes, format); \
                    UNROLLED for (int r = 0; r < rows; r++) { \
                        const vec x = load(in.data, r * in.stride + k + v * WIDTH, WIDTH, FLOAT32); \
                        sums[r][0] += x * a, sums[r][1] += x * b; \
                    } \
                } \
            }
            for (; k + 4 * WIDTH <= dim; k += 4 * WIDTH) DOT(4, WIDTH)
            for (; k + WIDTH <= dim; k += WIDTH) DOT(1, WIDTH)
            if (k < dim) DOT(1, dim - k)
            UNROLLED for (int r = 0; r < rows; r++) pairs[r][i] = fold_tree(sums[r][0], sums[r][1], 0);
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            UNROLLED for (int left = WIDTH / 4; left; left /= 2) UNROLLED for (int i = 0; i < left; i++)
                pairs[r][i] = fold_tree(pairs[r][2 * i], pairs[r][2 * i + 1], left == 1);
            store(out.data + r * out.stride + t, pairs[r][0]);
        }
    }
}

/* out[r] += sum over t of in[r][t] * values[t] */
INLINE void exact_values(const int rows, const int format, struct matrix out, struct matrix in, const struct source *values,
                         i64 dim) {
    i64 k = 0;
#define WEIGH(vectors, lanes) { \
        vec sums[ROWS][vectors] = {0}; \
        for (i64 t = 0; t < values->count; t++) { \
            const char *token = values->data[t]; \
            prefetch(token, k, vectors * WIDTH, format); \
            UNROLLED for (int i = 0; i < vectors; i++) { \
                const vec a = load(token, k + i * WIDTH, lanes, format); \
                UNROLLED for (int r = 0; r < rows; r++) sums[r][i] += in.data[r * in.stride + t] * a; \
            } \
        } \
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int i = 0; i < vectors; i++) \
            add_to(out.data + r * out.stride + k + i * WIDTH, sums[r][i]); \
    }
    if (WIDTH == 16 || rows <= 3) /* only AVX-512 has the registers for more */
        for (; k + 4 * WIDTH <= dim; k += 4 * WIDTH) WEIGH(4, WIDTH)
    for (; k + 2 * WIDTH <= dim; k += 2 * WIDTH) WEIGH(2, WIDTH)
    for (; k < dim; k += WIDTH) WEIGH(1, dim - k)
}

INLINE void multiply_as(const int rows, const struct task *task, const struct side *side, struct matrix out,
                        struct matrix in, const struct source *from) {
    const int is_keys = side == &task->call->keys;
    const i64 group = task->call->group, dim = side->dim;
#define FOR_FORMAT(function) \
    (side->format == FLOAT32    ? function(rows, FLOAT32, out, in, from, dim) \
     : side->format == BFLOAT16 ? function(rows, BFLOAT16, out, in, from, dim) \
                                : function(rows, FLOAT16, out, in, from, dim))
#define FOR_BITS(bits) \
    packed_rows(rows, bits, out, in, task->folded, (const uint8_t *)from->data[i], from->scales[i], \
                is_keys ? dim : group, is_keys ? group : dim, group)
    if (!from->is_packed) is_keys ? FOR_FORMAT(exact_scores) : FOR_FORMAT(exact_values);
    else for (i64 i = 0; i < from->count; i++) {
        side->bits == 2 ? FOR_BITS(2) : side->bits == 4 ? FOR_BITS(4) : FOR_BITS(8);
        if (is_keys) out.data += group;
        else in.data += group;
    }
}

/* The product for at most ROWS rows. */
static __attribute__((noinline)) void multiply_few(const struct task *task, i64 rows, const struct side *side,
                                                   struct matrix out, struct matrix in, const struct source *from) {
    if (rows == 1) multiply_as(1, task, side, out, in, from);
    else if (rows == 2) multiply_as(2, task, side, out, in, from);
    else if (rows == 3) multiply_as(3, task, side, out, in, from);
    else multiply_as(ROWS, task, side, out, in, from);
}

static void multiply(const struct task *task, const struct side *side, struct matrix out, struct matrix in,
                     const struct source *from) {
    for (i64 row = 0; row < task->rows; row += ROWS)
        multiply_few(task, least(task->rows - row, ROWS), side, from_row(out, row), from_row(in, row), from);
}
