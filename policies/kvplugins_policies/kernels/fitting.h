/* `fitting.fit`, one block at a time. That explains the steps. */
#define notches_of NAME(notches_of)
#define to_bfloat16 NAME(to_bfloat16)
#define largest_in_block NAME(largest_in_block)
#define centre_block NAME(centre_block)
#define share_bits NAME(share_bits)
#define fit_block NAME(fit_block)

INLINE float notches_of(float magnitude) { return magnitude > 0 ? fminf(fmaxf(-4 * log2f(magnitude), 0), 63) : 63; }

INLINE uint16_t to_bfloat16(float x) {
    const union { float number; uint32_t bits; } wide = {x};
    return x != x ? 0x7fc0 : (wide.bits + 0x7fff + (wide.bits >> 16 & 1)) >> 16;
}

INLINE float largest_in_block(const float *row) {
    vec largest = {0};
    for (int t = 0; t < BLOCK; t += WIDTH) largest = vmax((vec)((ivec)load(row, t, WIDTH, FLOAT32) & INT32_MAX), largest);
    return largest_lane(largest);
}

/* Sets the header but for widths and scales. `centred` is in units of the top, and 0 for tokens that are not usable. */
INLINE void centre_block(float *centred, uint16_t *header, float *means, const float *input, const uint8_t *usable,
                         float count, const float *usual, i64 dim) {
    float along = 0, usual_energy = 0, top = 0x1p-60f;
    for (i64 c = 0; c < dim; c++) {
        vec sums = {0};
        for (int t = 0; t < BLOCK; t += WIDTH) {
            const vec x = choose(load_bytes(usable + t, WIDTH) != 0, load(input, c * BLOCK + t, WIDTH, FLOAT32), splat(0));
            store(centred + c * BLOCK + t, x), sums += x;
        }
        means[c] = total(sums) / count;
        along += means[c] * usual[c], usual_energy += usual[c] * usual[c];
    }
    const float share = from_bfloat16(header[dim] = to_bfloat16(along / fmaxf(usual_energy, 0x1p-60f)));
    for (i64 c = 0; c < dim; c++) top = fmaxf(top, 2 * (largest_in_block(centred + c * BLOCK) + fabsf(share * usual[c])));
    top = from_bfloat16(header[dim + 1] = to_bfloat16(share != share ? share : top));

    for (i64 c = 0; c < dim; c++) {
        const float own = (means[c] - share * usual[c]) / top;
        const int notch = notches_of(fabsf(own)) + 0.5f;
        const float mean = share * usual[c] + (notch == 63 ? 0 : copysignf(exp2f(notch / -4.f), own)) * top;
        header[c] = notch << 9 | (own < 0) << 15;
        for (int t = 0; t < BLOCK; t += WIDTH) {
            const vec x = (load(centred, c * BLOCK + t, WIDTH, FLOAT32) - mean) * (1 / top);
            store(centred + c * BLOCK + t, choose((load_bytes(usable + t, WIDTH) != 0) & (x - x == 0), x, splat(0)));
        }
    }
}

/* Give each bit to the coordinate where it removes the most error. `gains` has room for a vector past `dim`. */
INLINE void share_bits(int32_t *widths, float *gains, const float *energies, const float *errors, i64 dim, i64 bits) {
    for (i64 c = 0; c < dim; c++) gains[c] = energies[c] * (errors[0] - errors[1]);
    store(gains + dim, splat(-1));
    for (; bits > 0; bits--) {
        vec largest = splat(-1);
        for (i64 c = 0; c < dim; c += WIDTH) largest = vmax(load(gains, c, WIDTH, FLOAT32), largest);
        const float best = largest_lane(largest);
        if (best < 0) return;
        i64 c = 0;
        while (gains[c] != best) c++;
        const int width = ++widths[c];
        gains[c] = width < 7 ? energies[c] * (errors[width] - errors[width + 1]) : -1;
    }
}

static int fit_block(const void *shared, i64 block) {
    const struct fitting *job = shared;
    const i64 dim = job->dim, head = block / job->blocks_per_head % job->heads, row = padded(dim);
    const uint8_t *usable = job->usable + block * BLOCK;
    uint16_t *header = job->headers + block * (dim + 2);
    float *centred = zeroed(dim * BLOCK + 5 * row), count = 0;
    if (!centred) return 1;
    float *energies = centred + dim * BLOCK, *scales = energies + row, *matches = scales + row, *spare = matches + row;
    int32_t *widths = (int32_t *)(spare + row);
    for (int t = 0; t < BLOCK; t++) count += usable[t] != 0;
    count = fmaxf(count, 1);

    centre_block(centred, header, spare, job->input + block * dim * BLOCK, usable, count, job->mean + head * dim, dim);
    for (i64 c = 0; c < dim; c++) {
        vec sums = {0};
        for (int t = 0; t < BLOCK; t += WIDTH) {
            const vec x = load(centred, c * BLOCK + t, WIDTH, FLOAT32);
            sums += x * x;
        }
        energies[c] = total(sums);
    }
    share_bits(widths, spare, energies, job->errors, dim, 8 * job->head_bytes[head]);
    for (i64 c = 0; c < dim; c++) {
        const float deviation = sqrtf(energies[c] / count), largest = largest_in_block(centred + c * BLOCK);
        const float follows = job->follows_largest[widths[c]];
        const float spread = powf(deviation, 1 - follows) * powf(largest / 2.75f, follows);
        spare[c] = floorf(notches_of(fminf(job->reach[widths[c]] * spread, largest)) + (widths[c] < 4 ? 0.5f : 0));
        scales[c] = exp2f(spare[c] / -4);
    }
    const int failed = search_block(job->codes + block * job->bytes * BLOCK, matches, centred, scales, widths, dim, job->bytes);
    for (i64 c = 0; c < dim; c++)
        header[c] |= widths[c] | (int)(matches[c] > 0 ? notches_of(energies[c] / matches[c]) + 0.5f : spare[c]) << 3;
    free_aligned(centred);
    return failed;
}

static int NAME(fit)(const struct fitting *job) {
    return for_each(job->pool, job->blocks > 1, (struct loop){fit_block, job, job->blocks});
}
