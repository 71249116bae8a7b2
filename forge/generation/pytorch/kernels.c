// The decoder's operations for a CPU; ops.py says what each one computes.
// native.py defines HEADS, KV_HEADS, CHANNELS, EPS and BF16. Arithmetic is fp32, a register at a time.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(__AVX2__)
#define LANES 8
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14
#define ODD 1, 3, 5, 7, 9, 11, 13, 15
#else
#define LANES 4
#define EVEN 0, 2, 4, 6
#define ODD 1, 3, 5, 7
#endif

#define GROUP (HEADS / KV_HEADS)
#define QKV_WIDTH ((HEADS + 2 * KV_HEADS) * CHANNELS)
#define SLOT_WIDTH (2 * KV_HEADS * CHANNELS)
#define PARTS (CHANNELS / LANES)
#define INLINE static inline __attribute__((always_inline))

typedef int64_t i64;
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

#if BF16
typedef uint16_t real;
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
#ifdef __AVX512BF16__
#include <immintrin.h>
INLINE floats load(const real *p) { return (floats)((words)_mm512_cvtepu16_epi32((__m256i)*(halves *)p) << 16); }
INLINE void store(real *p, floats x) { *(halves *)p = (halves)_mm512_cvtneps_pbh(x); }
#else
INLINE floats load(const real *p) { return (floats)(__builtin_convertvector(*(halves *)p, words) << 16); }
INLINE void store(real *p, floats x) {  // to nearest, ties to even
    words bits = (words)x;
    *(halves *)p = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, halves);
}
#endif
#else
typedef float real;
INLINE floats load(const real *p) { return *(floats *)p; }
INLINE void store(real *p, floats x) { *(floats *)p = x; }
#endif

// Lane i of the result is the sum of x[i]'s lanes. Summing them all at once takes far fewer steps.
INLINE floats sum_each(floats x[LANES]) {
#pragma GCC unroll 4
    for (int n = LANES / 2; n; n /= 2)
#pragma GCC unroll 8
        for (int i = 0; i < n; i++)
            x[i] = __builtin_shufflevector(x[2 * i], x[2 * i + 1], EVEN) +
                   __builtin_shufflevector(x[2 * i], x[2 * i + 1], ODD);
    return x[0];
}

INLINE float sum(floats x) {
    for (int n = LANES / 2; n; n /= 2) x = __builtin_shufflevector(x, x, EVEN) + __builtin_shufflevector(x, x, ODD);
    return x[0];
}

INLINE floats choose(ints condition, floats yes, floats no) {
    return (floats)((condition & (ints)yes) | (~condition & (ints)no));
}

// e^x = 2^n e^r with |r| <= ln(2)/2, where seven terms of the series reach fp32 precision.
INLINE floats exponential(floats x) {
    const floats zero = {0};
    x = choose(x < -87, zero - 87, choose(x > 87, zero + 87, x));
    floats n = x * 1.44269504f + 12582912.f - 12582912.f;  // adding 1.5 * 2^23 rounds to an integer
    floats r = x - n * 0.693359375f + n * 2.12194440e-4f, series = zero + 1;
    for (int k = 7; k; k--) series = 1 + series * (r * (1.f / k));
    return series * (floats)((__builtin_convertvector(n, ints) + 127) << 23);
}

void add_norm(real *out, float *residual, const real *x, const real *weight, i64 rows, i64 width) {
#pragma omp parallel for if (rows > 64)
    for (i64 row = 0; row < rows; row++) {
        floats *total = (floats *)(residual + row * width), squares = {0};
        for (i64 i = 0; i < width / LANES; i++) {
            total[i] += load(x + row * width + LANES * i);
            squares += total[i] * total[i];
        }
        float scale = 1 / sqrtf(sum(squares) / width + EPS);
        for (i64 i = 0; i < width / LANES; i++)
            store(out + row * width + LANES * i, total[i] * scale * load(weight + LANES * i));
    }
}

void swiglu(real *out, const real *gate_up, i64 rows, i64 width) {
#pragma omp parallel for if (rows > 16)
    for (i64 row = 0; row < rows; row++)
        for (i64 i = 0; i < width; i += LANES) {
            floats gate = load(gate_up + 2 * row * width + i), up = load(gate_up + (2 * row + 1) * width + i);
            store(out + row * width + i, gate * up / (1 + exponential(-gate)));
        }
}

void rotate_and_store(real *qkv, const real *query_norm, const real *key_norm, const floats *cos,
                      const floats *sin, real *cache, const i64 *slots, i64 rows) {
#pragma omp parallel for if (rows > 64)
    for (i64 row = 0; row < rows; row++) {
        for (int head = 0; head < HEADS + KV_HEADS; head++) {
            real *channels = qkv + row * QKV_WIDTH + head * CHANNELS;
            const real *norm = head < HEADS ? query_norm : key_norm;
            floats x[PARTS], squares = {0};
            for (int i = 0; i < PARTS; i++) x[i] = load(channels + LANES * i), squares += x[i] * x[i];
            if (norm) {
                float scale = 1 / sqrtf(sum(squares) / CHANNELS + EPS);
                for (int i = 0; i < PARTS; i++) x[i] *= scale * load(norm + LANES * i);
            }
            for (int i = 0; i < PARTS; i++) {
                floats turned = i < PARTS / 2 ? -x[i + PARTS / 2] : x[i - PARTS / 2];
                store(channels + LANES * i, x[i] * cos[row * PARTS + i] + turned * sin[row * PARTS + i]);
            }
        }
        memcpy(cache + slots[row] * SLOT_WIDTH, qkv + row * QKV_WIDTH + HEADS * CHANNELS, SLOT_WIDTH * sizeof(real));
    }
}

// One key-value head of one row, LANES slots at a time, with a running softmax.
INLINE void attend_head(real *out, const real *query, const real *cache, const i64 *slots, i64 length,
                        float divisor, float softcap, const float *sinks) {
    const ints lane = (ints){EVEN} / 2;
    const floats zero = {0};
    floats q[GROUP][PARTS], mixed[GROUP][PARTS] = {0}, total[GROUP] = {0};
    float peak[GROUP];
    for (int g = 0; g < GROUP; g++) {
        peak[g] = sinks ? sinks[g] : -INFINITY;
        total[g][0] = sinks ? 1 : 0;
        for (int i = 0; i < PARTS; i++) q[g][i] = load(query + g * CHANNELS + LANES * i) / divisor;
    }
    for (i64 start = 0; start < length; start += LANES) {
        int count = length - start < LANES ? length - start : LANES;
        floats products[GROUP][LANES], weights[GROUP];
        for (int t = 0; t < LANES; t++) {
            const real *key = cache + slots[start + (t < count ? t : 0)] * SLOT_WIDTH;
            const real *ahead = cache + slots[start + t + LANES < length ? start + t + LANES : 0] * SLOT_WIDTH;
            for (int i = 0; i < CHANNELS; i += 64 / sizeof(real))
                __builtin_prefetch(ahead + i), __builtin_prefetch(ahead + SLOT_WIDTH / 2 + i);
            for (int g = 0; g < GROUP; g++) {
                floats product = zero;
                for (int i = 0; i < PARTS; i++) product += q[g][i] * load(key + LANES * i);
                products[g][t] = product;
            }
        }
        for (int g = 0; g < GROUP; g++) {
            floats scores = sum_each(products[g]);
            if (softcap) scores = softcap * (1 - 2 / (1 + exponential(scores * (2 / softcap))));  // tanh
            float top = peak[g];
            for (int t = 0; t < LANES; t++) top = scores[t] > top ? scores[t] : top;
            if (top > peak[g]) {
                floats fade = exponential(zero + (peak[g] - top));
                peak[g] = top, total[g] *= fade;
                for (int i = 0; i < PARTS; i++) mixed[g][i] *= fade;
            }
            weights[g] = choose(lane < count, exponential(scores - top), zero);
            total[g] += weights[g];
        }
        for (int t = 0; t < count; t++) {
            const real *value = cache + slots[start + t] * SLOT_WIDTH + SLOT_WIDTH / 2;
            for (int g = 0; g < GROUP; g++)
                for (int i = 0; i < PARTS; i++) mixed[g][i] += weights[g][t] * load(value + LANES * i);
        }
    }
    for (int g = 0; g < GROUP; g++)
        for (int i = 0; i < PARTS; i++) store(out + g * CHANNELS + LANES * i, mixed[g][i] / sum(total[g]));
}

// Neighbouring rows share a prompt, so after the first of them its keys come from the processor's cache.
void attend(real *out, const real *query, i64 stride, const real *cache, const i64 *table, const i64 *lengths,
            i64 rows, i64 longest, const float *sinks, double divisor, double softcap) {
#pragma omp parallel for collapse(2) schedule(dynamic, KV_HEADS)
    for (i64 row = 0; row < rows; row++)
        for (i64 head = 0; head < KV_HEADS; head++)
            attend_head(out + (row * HEADS + head * GROUP) * CHANNELS, query + row * stride + head * GROUP * CHANNELS,
                        cache + head * CHANNELS, table + row * longest, lengths[row], divisor, softcap,
                        sinks ? sinks + head * GROUP : NULL);
}

#if BF16 && defined(__AVX512BF16__)
// A matmul that reads the weights as they lie, so that a new version needs no repacking.
// A tile is 4 rows by 4 outputs of dot products, with the next tile's weights fetched meanwhile.
INLINE floats tile(const real *x[4], const real *weight, i64 width, const char *ahead, i64 pace) {
    floats dots[16] = {0};
    for (i64 k = 0; k < width; k += 32) {
        __m512bh w[4];
        for (int n = 0; n < 4; n++) w[n] = (__m512bh)_mm512_loadu_si512(weight + n * width + k);
        for (i64 line = 0; line < pace; line++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 4
        for (int m = 0; m < 4; m++) {
            __m512bh row = (__m512bh)_mm512_loadu_si512(x[m] + k);
            for (int n = 0; n < 4; n++) dots[4 * m + n] = _mm512_dpbf16_ps(dots[4 * m + n], row, w[n]);
        }
    }
    return sum_each(dots);
}

void linear(real *out, const real *x, const real *weight, i64 rows, i64 outputs, i64 width) {
    i64 row_tiles = (rows + 3) / 4, pace = (4 + row_tiles - 1) / row_tiles;
#pragma omp parallel for
    for (i64 block = 0; block < outputs; block += 16)
        for (i64 m = 0; m < rows; m += 4) {
            const real *inputs[4];
            for (int i = 0; i < 4; i++) inputs[i] = x + (m + i < rows ? m + i : m) * width;
            for (i64 n = block; n < block + 16; n += 4) {
                const char *ahead = (char *)(weight + (n + 16) * width) + m / 4 * pace * width * 2;
                real results[16];
                store(results, tile(inputs, weight + n * width, width, ahead, m / 4 * pace < 4 ? pace : 0));
                for (int i = 0; i < 4 && m + i < rows; i++)
                    memcpy(out + (m + i) * outputs + n, results + 4 * i, 4 * sizeof(real));
            }
        }
}
#elif !BF16
// A matmul that reads the weights as they lie, so that a new version needs no repacking. Only x is
// transposed: a register holds one input of LANES rows, and meets one weight at a time.
#define SUMS 12  // registers of them in a tile

INLINE void tile(float *out, const floats *x, const float *weight, i64 rows, i64 outputs, i64 width,
                 const int tall, const int wide, const char *ahead, i64 pace) {
    floats sums[SUMS] = {0};
    for (i64 k = 0; k < width; k += 4) {
        for (i64 line = 0; line < pace; line++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 4
        for (int step = 0; step < 4; step++)
#pragma GCC unroll 12
            for (int i = 0; i < tall * wide; i++)
                sums[i] += x[(k + step) * tall + i % tall] * weight[i / tall * width + k + step];
    }
    float results[SUMS * LANES];
#pragma GCC unroll 12
    for (int i = 0; i < tall * wide; i++) store(results + i * LANES, sums[i]);
    for (int m = 0; m < tall * LANES && m < rows; m++)
        for (int n = 0; n < wide; n++) out[m * outputs + n] = results[n * tall * LANES + m];
}

void linear(float *out, const float *x, const float *weight, i64 rows, i64 outputs, i64 width) {
    const i64 panels = (rows + 2 * LANES - 1) / (2 * LANES), pace = (2 + panels - 1) / panels;
    float *turned = aligned_alloc(64, panels * 2 * LANES * width * sizeof(float));
#pragma omp parallel
    {
#pragma omp for
        for (i64 m = 0; m < rows; m += 2 * LANES) {
            i64 height = rows - m > LANES ? 2 * LANES : LANES;
            for (i64 i = 0; i < height; i++)
                for (i64 k = 0; k < width; k++)
                    turned[m * width + k * height + i] = m + i < rows ? x[(m + i) * width + k] : 0;
        }
#pragma omp for
        for (i64 block = 0; block < outputs; block += 6) {
            const i64 n = block + 6 <= outputs ? block : outputs - 6;
            const char *ahead = (const char *)(weight + (n + 6) * width);  // the next block's weights
            for (i64 m = 0; m < rows; m += 2 * LANES, ahead += 16 * pace * width) {
                float *to = out + m * outputs + n;
                const floats *panel = (floats *)(turned + m * width);
                i64 lines = m < 4 * LANES ? pace : 0;
                if (rows - m > LANES) tile(to, panel, weight + n * width, rows - m, outputs, width, 2, 6, ahead, lines);
                else tile(to, panel, weight + n * width, rows - m, outputs, width, 1, 6, ahead, lines);
            }
        }
    }
    free(turned);
}
#endif
