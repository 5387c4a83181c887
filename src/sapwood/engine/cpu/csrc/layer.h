// A whole decoder layer of a sampling pass, in one call.
//
// The weights push all else out of the caches as they stream by, so each step in Python between two kernels is slow.
#pragma once

#include "attention.h"
#include "projection.h"

typedef struct { Projection qkv, output, gate_up, down; Heads heads; } Layer;
typedef struct { long counts[4]; Update all[]; } LayerUpdates;  // those of each projection in turn

// Compute out [tokens, width] from input, and write the tokens' keys and values to their slots [tokens].
//
// `attention` lacks its query and results. `tables` are the activation cache's, in the order of `widths` below and then
// the output's. They get the tokens' rows from `first_row` on. Without a cache they are NULL.
int sample_layer(const Layer *l, const LayerUpdates *updates, const Attention *attention, float *const *tables,
                 const float *input, const float *cos, const float *sin, const long *slots, float *out, long rotary,
                 long first_row, long threads) {
    Attention a = *attention;
    const long rows = a.tokens, *counts = updates->counts;
    const long widths[] = {l->output.inputs, l->heads.counts[0], l->output.outputs, l->gate_up.outputs};
    long floats = round_up(rows * l->qkv.outputs, 16) + rows * l->output.inputs;
    for (int i = 0; i < 4; i++) floats += tables[i] ? 0 : round_up(rows * widths[i], 16);
    float *memory = allocate(floats), *next = memory, *results[4];
    if (!memory) return OUT_OF_MEMORY;
    for (int i = 0; i < 4; i++) results[i] = tables[i] ? tables[i] + first_row * widths[i] : take(&next, rows * widths[i]);
    float *merged = take(&next, rows * l->qkv.outputs), *query = next, *middle = results[2], *gate_up = results[3];
    a.query = query, a.output = results[0], a.logsumexp = results[1];
    const Update *u = updates->all;
    const int status =
        project(&l->qkv, u, input, NULL, merged, counts[0], rows, threads) ||
        split_heads(&l->heads, merged, cos, sin, slots, query, (float *)a.key, (float *)a.value, NULL, rotary, rows, threads) ||
        attend(&a, threads) ||
        project(&l->output, u += counts[0], a.output, input, middle, counts[1], rows, threads) ||
        project(&l->gate_up, u += counts[1], middle, NULL, gate_up, counts[2], rows, threads) ||
        project(&l->down, u += counts[2], gate_up, middle, out, counts[3], rows, threads);
    if (tables[4]) memcpy(tables[4] + first_row * l->down.outputs, out, rows * l->down.outputs * sizeof(float));
    release(memory);
    return status;
}
