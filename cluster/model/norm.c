// Adds a layer's output to the hidden states and normalises them, in one pass. See norm.py.

#include <math.h>
#include <stdint.h>

void add_and_norm(float *restrict hidden, const float *restrict added, float *restrict normed, int64_t tokens,
                  int64_t width, float floor, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t token = 0; token < tokens; token++) {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t i = token * width; i < (token + 1) * width; i++) {
            hidden[i] += added[i];
            squares += hidden[i] * hidden[i];
        }
        float factor = 1 / sqrtf(squares + floor);
        for (int64_t i = token * width; i < (token + 1) * width; i++) normed[i] = hidden[i] * factor;
    }
}
