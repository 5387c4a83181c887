// A decoder layer's projections, each fused with the norm or SwiGLU before it, with LoRA, and with the residual.
#pragma once

#include "matmul.h"

#define LORA_ROWS 48  // in the backward pass, so many rows stay in the cache through all of LoRA's products

typedef struct { const float *weight; double epsilon; } Norm;

// Frozen linear layers that read the same input, merged into one.
typedef struct {
    const float *weight, *bias;  // packed [outputs / LANES][inputs, rounded up][LANES], and [outputs] or NULL
    long inputs, outputs;
    Norm norm;    // an RMSNorm comes first, if this has a weight
    long swiglu;  // or the input is gate and up, side by side
} Projection;

// One adapter's update to some rows and columns of a projection's output.
typedef struct {
    const float *a, *b;      // [rank, inputs] and [columns, rank]
    float *grad_a, *grad_b;  // for the backward pass
    long rank, first_row, end_row, first_column, columns;  // `end_row` may be past the batch's end
    double scale;
} Update;

INLINE long rows_of(const Update *u, long rows) { return max(min(u->end_row, rows) - u->first_row, 0); }

INLINE float inverse_rms(Norm norm, const float *x, long width) {
    return 1 / sqrtf(dot(x, x, width) / width + (float)norm.epsilon);
}

static void rms_norm(float *out, Norm norm, const float *x, long width) {
    const float inverse = inverse_rms(norm, x, width);
    for (long i = 0, n = width; n > 0; i += LANES, n -= LANES)
        store_some(out + i, load_some(x + i, n) * inverse * load_some(norm.weight + i, n), n);
}

// Turn the gradient of a norm's output into that of its input x, in place.
static void rms_norm_backward(float *grad, Norm norm, const float *x, long width) {
    for (long i = 0, n = width; n > 0; i += LANES, n -= LANES)
        store_some(grad + i, load_some(grad + i, n) * load_some(norm.weight + i, n), n);
    const float inverse = inverse_rms(norm, x, width), along = dot(grad, x, width) * inverse * inverse / width;
    for (long i = 0, n = width; n > 0; i += LANES, n -= LANES)
        store_some(grad + i, (load_some(grad + i, n) - load_some(x + i, n) * along) * inverse, n);
}

static void swiglu(float *out, const float *gate_up, long width) {
    for (long i = 0, n = width; n > 0; i += LANES, n -= LANES) {
        vec gate = load_some(gate_up + i, n);
        store_some(out + i, gate * sigmoid(gate) * load_some(gate_up + width + i, n), n);
    }
}

// Turn the gradient of SwiGLU's output, in the first half of grad [2 * width], into those of gate and up.
static void swiglu_backward(float *grad, const float *gate_up, long width) {
    for (long i = 0, n = width; n > 0; i += LANES, n -= LANES) {
        vec gate = load_some(gate_up + i, n), up = load_some(gate_up + width + i, n), open = sigmoid(gate);
        vec scaled = load_some(grad + i, n) * open;
        store_some(grad + i, scaled * up * (1.0f + gate * (1.0f - open)), n);
        store_some(grad + width + i, scaled * gate, n);
    }
}

INLINE long input_width(const Projection *p) { return p->swiglu ? 2 * p->inputs : p->inputs; }

// Compute what the linear layers read from one row of the input.
static void activate(float *out, const Projection *p, const float *input) {
    if (p->norm.weight) rms_norm(out, p->norm, input, p->inputs);
    else if (p->swiglu) swiglu(out, input, p->inputs);
    else memcpy(out, input, p->inputs * sizeof(float));
}

// Compute out [rows, outputs] from input [rows, input width], and add any residual [rows, outputs].
int project(const Projection *p, const Update *updates, const float *input, const float *residual, float *out,
            long count, long rows, long threads) {
    const long stride = round_up(p->inputs, 32) + 16;  // rows a power of 2 apart would evict one another
    long low_floats = 0;
    for (long u = 0; u < count; u++) low_floats += round_up(rows_of(updates + u, rows) * updates[u].rank, 16);
    float *memory = allocate(threads * BLOCK_FLOATS + rows * stride + low_floats);
    if (!memory) return OUT_OF_MEMORY;
    float *x = memory + threads * BLOCK_FLOATS, *lows = x + rows * stride;
#pragma omp parallel num_threads(threads)
    {
        float *scratch = memory + omp_get_thread_num() * BLOCK_FLOATS, *next = lows;
        Rows plus = residual ? (Rows){(float *)residual, p->outputs} : (Rows){(float *)p->bias, 0};
        if (residual && p->bias) plus.data = out;
#pragma omp for schedule(static)
        for (long r = 0; r < rows; r++) {
            activate(x + r * stride, p, input + r * input_width(p));
            if (residual && p->bias) scale_add(out + r * p->outputs, p->bias, 1, residual + r * p->outputs, p->outputs);
        }
        for (const Update *u = updates; u < updates + count; u++)
            multiply_share((Product){rows_of(u, rows), u->rank, p->inputs, {x + u->first_row * stride, stride, 1},
                                     {u->a, p->inputs, COLUMN_MAJOR}, {take(&next, rows_of(u, rows) * u->rank), u->rank},
                                     .scale = u->scale}, scratch);
        multiply_share((Product){rows, p->outputs, p->inputs, {x, stride, 1},
                                 {p->weight, round_up(p->inputs, LANES), PACKED}, {out, p->outputs}, plus, 1}, scratch);
#pragma omp barrier
        next = lows;
        for (const Update *u = updates; u < updates + count; u++) {
            const Rows part = {out + u->first_row * p->outputs + u->first_column, p->outputs};
            multiply_share((Product){rows_of(u, rows), u->columns, u->rank, {take(&next, rows_of(u, rows) * u->rank), u->rank, 1},
                                     {u->b, u->rank, COLUMN_MAJOR}, part, part, 1}, scratch);
        }
    }
    release(memory);
    return DONE;
}

// Add one update's part to the gradient of x [rows, inputs], and to sums [rank, inputs + columns]: A's beside B.T's.
static void update_backward(const Update *u, long inputs, long rows, const float *x, Rows grad_out, Rows grad_x,
                            float *sums, float *low, float *scratch) {
    const long rank = u->rank, width = inputs + u->columns;
    const Rows sum_a = {sums, width}, sum_b = {sums + inputs, width};
    const float *grad = grad_out.data + u->first_column;
    multiply((Product){rows, rank, inputs, {x, inputs, 1}, {u->a, inputs, COLUMN_MAJOR}, {low, rank}, .scale = u->scale},
             scratch);
    multiply((Product){rank, u->columns, rows, {low, 1, rank}, {grad, grad_out.stride, ROW_MAJOR}, sum_b, sum_b, 1},
             scratch);
    multiply((Product){rows, rank, u->columns, {grad, grad_out.stride, 1}, {u->b, rank, ROW_MAJOR}, {low, rank},
                       .scale = u->scale}, scratch);
    multiply((Product){rank, inputs, rows, {low, 1, rank}, {x, inputs, ROW_MAJOR}, sum_a, sum_a, 1}, scratch);
    multiply((Product){rows, inputs, rank, {low, rank, 1}, {u->a, inputs, ROW_MAJOR}, grad_x, grad_x, 1}, scratch);
}

// The backward pass of `project`, for updates that cover every row: their gradients, and the input's.
//
// Row r of the input is input[index[r]], if there is an index.
int project_backward(const Projection *p, const Update *updates, const float *input, const long *index,
                     const float *grad_out, float *grad_input, long count, long rows, long threads) {
    const long width = input_width(p), inputs = p->inputs, outputs = p->outputs;
    long sum_floats = 0, rank = 0;
    for (const Update *u = updates; u < updates + count; u++)
        sum_floats += round_up(u->rank * (inputs + u->columns), 16), rank = max(rank, u->rank);
    const long own_floats = sum_floats + BLOCK_FLOATS + LORA_ROWS * (inputs + rank);
    float *memory = allocate(threads * own_floats);
    if (!memory) return OUT_OF_MEMORY;
#pragma omp parallel num_threads(threads)
    {
        float *sums = memory + omp_get_thread_num() * own_floats, *scratch = sums + sum_floats;
        float *x = scratch + BLOCK_FLOATS, *low = x + LORA_ROWS * inputs;
        memset(sums, 0, sum_floats * sizeof(float));
        multiply_share((Product){rows, inputs, outputs, {grad_out, outputs, 1},
                                 {p->weight, round_up(inputs, LANES), PACKED_TRANSPOSED}, {grad_input, width},
                                 .scale = 1}, scratch);
#pragma omp barrier
#pragma omp for schedule(static)
        for (long first = 0; first < rows; first += LORA_ROWS) {
            const long end = min(first + LORA_ROWS, rows);
            for (long r = first; r < end && count; r++)
                activate(x + (r - first) * inputs, p, input + (index ? index[r] : r) * width);
            float *next = sums;
            for (const Update *u = updates; u < updates + count; u++)
                update_backward(u, inputs, end - first, x, (Rows){(float *)grad_out + first * outputs, outputs},
                                (Rows){grad_input + first * width, width},
                                take(&next, u->rank * (inputs + u->columns)), low, scratch);
            for (long r = first; r < end; r++) {
                const float *row = input + (index ? index[r] : r) * width;
                float *grad = grad_input + r * width;
                if (p->norm.weight) rms_norm_backward(grad, p->norm, row, inputs);
                if (p->swiglu) swiglu_backward(grad, row, inputs);
            }
        }
        float *next = memory;  // the threads' sums are added in a fixed order, so that a run repeats exactly
        for (const Update *u = updates; u < updates + count; u++) {
            const long both = inputs + u->columns;
            float *total = take(&next, u->rank * both);
#pragma omp for schedule(static) nowait
            for (long i = 0; i < u->rank; i++) {
                float *row = total + i * both;
                for (long t = 1; t < omp_get_num_threads(); t++) scale_add(row, row + t * own_floats, 1, row, both);
                memcpy(u->grad_a + i * inputs, row, inputs * sizeof(float));
                for (long j = 0; j < u->columns; j++) u->grad_b[j * u->rank + i] = row[inputs + j];
            }
        }
    }
    release(memory);
    return DONE;
}

// The heads of a merged projection's output: queries, keys and values, with any norms of the first two.
typedef struct {
    long counts[3], dim;
    Norm norms[2];
} Heads;

// Rotate each pair (x[i], x[i + half]) in place. With `is_transposed` it is the backward pass.
static void rotate_head(float *x, const float *cos, const float *sin, long half, int is_transposed) {
    for (long i = 0, n = half; n > 0; i += LANES, n -= LANES) {
        vec low = load_some(x + i, n), high = load_some(x + half + i, n);
        vec down = -load_some(sin + i, n), up = load_some(sin + half + i, n);
        store_some(x + i, low * load_some(cos + i, n) + high * (is_transposed ? up : down), n);
        store_some(x + half + i, high * load_some(cos + half + i, n) + low * (is_transposed ? down : up), n);
    }
}

// Split merged [rows, heads * dim] into query, key and value, with norms and RoPE by cos and sin [rows, rotary].
//
// Given slots [rows], keys and values go to those. Given `grad_merged`, it is the backward pass instead, which reads
// the three as gradients.
int split_heads(const Heads *h, const float *merged, const float *cos, const float *sin, const long *slots,
                float *query, float *key, float *value, float *grad_merged, long rotary, long rows, long threads) {
    float *const parts[] = {query, key, value};
    const long dim = h->dim, width = (h->counts[0] + h->counts[1] + h->counts[2]) * dim;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (long r = 0; r < rows; r++)
        for (long kind = 0, at = r * width; kind < 3; kind++)
            for (long head = 0; head < h->counts[kind]; head++, at += dim) {
                const int has_norm = kind < 2 && h->norms[kind].weight;
                float *part = parts[kind] + ((slots && kind ? slots[r] : r) * h->counts[kind] + head) * dim;
                float *out = grad_merged ? grad_merged + at : part;
                if (has_norm && !grad_merged) rms_norm(out, h->norms[kind], merged + at, dim);
                else scale_add(out, grad_merged ? part : merged + at, 1, NULL, dim);
                if (kind < 2) rotate_head(out, cos + r * rotary, sin + r * rotary, rotary / 2, grad_merged != NULL);
                if (has_norm && grad_merged) rms_norm_backward(out, h->norms[kind], merged + at, dim);
            }
    return DONE;
}
