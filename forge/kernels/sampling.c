// Draw tokens from logits by inverting their cumulative distribution, which is never written out.

#include "vectors.h"

#define SPAN 256  // tokens whose probabilities are summed together before any is looked at alone

INLINE floats weights_at(const real *logits, i64 i, float peak) {
    floats x = load(logits + i) - peak;
    return choose(x < -87, (floats){0}, exponential(x));
}

// The token at which the running sum passes `point`. Where rounding leaves it short, the last possible one.
INLINE i64 find(const real *logits, const float *spans, i64 size, float peak, double point) {
    i64 span = 0, token = 0;
    double before = 0, total = 0;
    for (i64 s = 0; s * SPAN < size && total <= point; total += spans[s++])
        if (spans[s] > 0) span = s, before = total;
    for (i64 i = span * SPAN; i < (span + 1) * SPAN && i < size; i += LANES) {
        floats weights = weights_at(logits, i, peak);
        for (int lane = 0; lane < LANES && before <= point; before += weights[lane++])
            if (weights[lane] > 0) token = i + lane;
    }
    return token;
}

// A uniform number below zero asks for the likeliest token. Logits that aren't finite give NaN.
void pick(i64 *tokens, float *logprobs, const real *all, const float *uniforms, i64 rows, i64 size, i64 draws) {
#pragma omp parallel for
    for (i64 row = 0; row < rows; row++) {
        const real *logits = all + row * size;
        floats top = load(logits);
        for (i64 i = 0; i < size; i += LANES) top = choose(load(logits + i) > top, load(logits + i), top);
        float peak = largest(top), spans[size / SPAN + 1];
        double total = 0;
        for (i64 s = 0; s * SPAN < size; total += spans[s++]) {
            floats span = {0};
            for (i64 i = s * SPAN; i < (s + 1) * SPAN && i < size; i += LANES) span += weights_at(logits, i, peak);
            spans[s] = sum(span);
        }
        for (i64 d = row * draws; d < (row + 1) * draws; d++) {
            i64 token = 0;
            if (uniforms[d] >= 0) token = find(logits, spans, size, peak, uniforms[d] * total);
            else while (token < size - 1 && value(logits[token]) != peak) token++;
            tokens[d] = token, logprobs[d] = value(logits[token]) - peak - log(total);
        }
    }
}
