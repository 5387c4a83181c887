// The LM head, on its weight [vocabulary, width] as it is stored, so that tied embeddings need no second copy.
#pragma once

#include "matmul.h"

#define STRIP_TOKENS 48  // a multiple of both LANES and TILE_ROWS
#define CHUNK_TOKENS 512

// Compute logits [rows, vocabulary]. The rows lie across the lanes, so only they have to be packed.
int head_logits(const float *weight, const float *hidden, float *logits, long rows, long vocabulary, long width,
                long threads) {
    float *packed = allocate(round_up(rows, LANES) * round_up(width, LANES));
    if (!packed) return OUT_OF_MEMORY;
    const long stride = pack(packed, (Right){hidden, width, COLUMN_MAJOR}, 0, width, 0, rows).stride;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (long first = 0; first < vocabulary; first += STRIP_TOKENS) for (long r = 0; r < rows; r += TILE_COLUMNS) {
        const long tokens = min(STRIP_TOKENS, vocabulary - first), count = min(TILE_COLUMNS, rows - r);
        const long vectors = ceil_div(count, LANES), share = TILE_ROWS * sizeof(float) / vectors;
        float strip[STRIP_TOKENS][TILE_COLUMNS], square[LANES][LANES];
        for (long t = 0; t < tokens; t += TILE_ROWS) {
            const float *left = weight + (first + t) * width;
            const Tile tile = {{left, width, 1}, packed + r * stride, width, stride * LANES, LANES, {strip[t], TILE_COLUMNS},
                               .scale = 1, (const char *)(left + 2 * TILE_ROWS * width), share * width, 2 * share};
            multiply_tile(min(TILE_ROWS, tokens - t), vectors, &tile);
        }
        for (long i = 0; i < count; i += LANES) for (long t = 0; t < tokens; t += LANES) {
            transpose_square((Rows){square[0], LANES}, &strip[t][i], TILE_COLUMNS, tokens - t, LANES);
            for (long j = 0; j < min(LANES, count - i); j++)
                store_some(logits + (r + i + j) * vocabulary + first + t, load(square[j]), tokens - t);
        }
    }
    release(packed);
    return DONE;
}

// The backward pass of `head_logits`: the gradient of hidden [rows, width] from that of the logits.
int head_backward(const float *weight, const float *grad_logits, float *grad, long rows, long vocabulary, long width,
                  long threads) {
    float *memory = allocate(threads * BLOCK_FLOATS);
    if (!memory) return OUT_OF_MEMORY;
#pragma omp parallel num_threads(threads)
    multiply_share((Product){rows, width, vocabulary, {grad_logits, vocabulary, 1}, {weight, width, ROW_MAJOR},
                             {grad, width}, .scale = 1}, memory + omp_get_thread_num() * BLOCK_FLOATS);
    release(memory);
    return DONE;
}

// Turn a row of logits into e^(logit - highest), update its running maximum and sum, and return their rescaling.
static float softmax_step(float *logits, long count, float *highest, float *total) {
    for (long i = count; i % LANES; i++) logits[i] = -INFINITY;
    vec high = splat(*highest), sum = {0};
    for (long i = 0; i < count; i += LANES) high = maximum(high, load(logits + i));
    const float top = max_lanes(high), factor = expf(*highest - top);
    for (long i = 0; i < count; i += LANES) {
        const vec weights = exponential(load(logits + i) - top);
        store(logits + i, weights), sum += weights;
    }
    *highest = top, *total = *total * factor + sum_lanes(sum);
    return factor;
}

// Compute the log-sum-exp [rows] of each row's logits and, unless `grad` is NULL, its gradient [rows, width].
//
// It takes a chunk of the vocabulary at a time for all rows, and so reads the weight once.
int head_logsumexp(const float *weight, const float *hidden, float *logsumexp, float *grad, long rows,
                   long vocabulary, long width, long threads) {
    const long stride = CHUNK_TOKENS + 16;
    float *memory = allocate(threads * BLOCK_FLOATS + rows * (stride + 1));
    if (!memory) return OUT_OF_MEMORY;
    float *logits = memory + threads * BLOCK_FLOATS, *total = logits + rows * stride, *highest = logsumexp;
    for (long r = 0; r < rows; r++) highest[r] = -INFINITY, total[r] = 0;
#pragma omp parallel num_threads(threads)
    for (long first = 0; first < vocabulary; first += CHUNK_TOKENS) {
        float *scratch = memory + omp_get_thread_num() * BLOCK_FLOATS;
        const float *chunk = weight + first * width;
        const long count = min(CHUNK_TOKENS, vocabulary - first);
        multiply_share((Product){rows, count, width, {hidden, width, 1}, {chunk, width, COLUMN_MAJOR}, {logits, stride},
                                 .scale = 1}, scratch);
#pragma omp barrier
#pragma omp for schedule(static)
        for (long r = 0; r < rows; r++) {
            const float factor = softmax_step(logits + r * stride, count, highest + r, total + r);
            if (grad && first && factor != 1) scale_add(grad + r * width, grad + r * width, factor, NULL, width);
        }
        if (grad)
            multiply_share((Product){rows, width, count, {logits, stride, 1}, {chunk, width, ROW_MAJOR}, {grad, width},
                                     {first ? grad : NULL, width}, 1}, scratch);
#pragma omp barrier
    }
    for (long r = 0; r < rows; r++) {
        if (grad) scale_add(grad + r * width, grad + r * width, 1 / total[r], NULL, width);
        logsumexp[r] = highest[r] + logf(total[r]);
    }
    release(memory);
    return DONE;
}
