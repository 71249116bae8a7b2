// What lies between a layer's matmuls: RMS norms and gated activations. Widths are multiples of LANES.

#include "vectors.h"

#define ACROSS for (i64 i = 0; i < width; i += LANES)

INLINE float inverse_rms(floats squares, i64 width, float eps) { return 1 / sqrtf(sum(squares) / width + eps); }

// Add x to the residual, and normalise the sum.
void add_norm(real *out, float *residual, const real *x, const real *weight, i64 rows, i64 width, double eps) {
#pragma omp parallel for if (rows > 16)
    for (i64 at = 0; at < rows * width; at += width) {
        floats squares = {0};
        ACROSS {
            floats total = *(floats *)(residual + at + i) += load(x + at + i);
            squares += total * total;
        }
        float scale = inverse_rms(squares, width, eps);
        ACROSS store(out + at + i, *(floats *)(residual + at + i) * scale * load(weight + i));
    }
}

void norm(real *out, const real *x, const real *weight, i64 rows, i64 width, double eps, double offset) {
#pragma omp parallel for if (rows * width > 32768)
    for (i64 at = 0; at < rows * width; at += width) {
        floats squares = {0};
        ACROSS squares += load(x + at + i) * load(x + at + i);
        float scale = inverse_rms(squares, width, eps);
        ACROSS store(out + at + i, load(x + at + i) * scale * (load(weight + i) + (float)offset));
    }
}

// Each `chunk` of rows adds to its own row of `weight_grads`, so that the sum doesn't depend on the threads.
void norm_backward(real *x_grad, float *weight_grads, i64 chunk, const real *grad, const real *x,
                   const real *weight, i64 rows, i64 width, double eps, double offset) {
#pragma omp parallel for schedule(static, chunk)
    for (i64 row = 0; row < rows; row++) {
        i64 at = row * width;
        floats squares = {0}, along = {0};
        ACROSS {
            squares += load(x + at + i) * load(x + at + i);
            along += load(x + at + i) * load(grad + at + i) * (load(weight + i) + (float)offset);
        }
        float scale = inverse_rms(squares, width, eps), mean = sum(along) * scale / width;
        ACROSS {
            floats unit = load(x + at + i) * scale, g = load(grad + at + i);
            *(floats *)(weight_grads + row / chunk * width + i) += g * unit;
            store(x_grad + at + i, (g * (load(weight + i) + (float)offset) - unit * mean) * scale);
        }
    }
}

// The activation is x * sigmoid(a x + b x^3), which covers SiLU and GELU's tanh form.
void gated(real *out, const real *gate, const real *up, i64 stride, i64 rows, i64 width, double a, double b) {
#pragma omp parallel for if (rows > 16)
    for (i64 row = 0; row < rows; row++) ACROSS {
        floats x = load(gate + row * stride + i), open = sigmoid(x * ((float)a + (float)b * x * x));
        store(out + row * width + i, x * open * load(up + row * stride + i));
    }
}

void gated_backward(real *gate_grad, real *up_grad, const real *grad, const real *gate, const real *up, i64 size,
                    double a, double b) {
#pragma omp parallel for
    for (i64 i = 0; i < size; i += LANES) {
        floats x = load(gate + i), cubic = (float)b * x * x, open = sigmoid(x * ((float)a + cubic));
        floats slope = open + x * open * (1 - open) * ((float)a + 3 * cubic);
        store(gate_grad + i, load(grad + i) * load(up + i) * slope);
        store(up_grad + i, load(grad + i) * x * open);
    }
}
