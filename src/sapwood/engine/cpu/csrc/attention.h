// Tree attention with an online softmax, as in FlashAttention (Dao et al., 2022, https://arxiv.org/abs/2205.14135).
//
// A row is one token's query for one of the heads that share a kv head. A block of neighbouring rows lies across the
// lanes, and fetches by slot only the keys that one of them sees. So the rows of a group read its prompt together.
#pragma once

#include "matmul.h"

#define CHUNK_KEYS 96

typedef struct {
    const float *query, *key, *value;  // [tokens, kv heads, group, dim], [slots, kv heads, dim or value dim]
    const float *sinks;                // [kv heads, group], or NULL
    float *output, *logsumexp;         // [tokens, kv heads, group, value dim] and [tokens, kv heads, group]
    const long *paths;                 // the slots of every segment's path, end to end
    const long *starts, *positions;    // [tokens]: where its path starts in those, and how far along it the token is
    long tokens, kv_heads, group, dim, value_dim, longest_path, window;
    double scale, softcap;
} Attention;

typedef struct { int slot; short first, last; } Key;  // with the range of a block's tokens that see it

// A block of rows, and the memory of the thread that computes it.
typedef struct {
    long head, first_row, rows, key_count;
    int tokens[TILE_COLUMNS];  // each row's, counted from the block's first
    Key *keys;
    int *open;  // by position, the index in `keys` of the latest token's ancestor
    float *scratch, *queries, *packed_queries, *chunk_keys, *chunk_values, *scores, *sums;
    float *grads, *packed_grads, *grad_scores, *chunk_grads;
} Block;

// Lay a thread's arrays out from `memory`, and return how many floats they take.
static long lay_out(Block *b, const Attention *a, float *memory) {
    const long dim = round_up(max(a->dim, a->value_dim), LANES);
    float *next = memory;
    float **by_row[] = {&b->queries, &b->packed_queries, &b->sums, &b->grads, &b->packed_grads};
    float **by_key[] = {&b->chunk_keys, &b->chunk_values, &b->chunk_grads};
    for (int i = 0; i < 5; i++) *by_row[i] = take(&next, TILE_COLUMNS * dim);
    for (int i = 0; i < 3; i++) *by_key[i] = take(&next, CHUNK_KEYS * dim);
    b->scores = take(&next, CHUNK_KEYS * TILE_COLUMNS), b->grad_scores = take(&next, CHUNK_KEYS * TILE_COLUMNS);
    b->scratch = take(&next, BLOCK_FLOATS);
    b->open = (int *)take(&next, a->longest_path);
    b->keys = (Key *)take(&next, 2 * min(LANES, a->tokens) * a->longest_path);  // a block has at most LANES segments
    return next - memory;
}

// Return how many rows the block at this multiple of LANES has, which is 0 if an earlier block covers them.
//
// Wide blocks multiply faster, but among many segments most of their pairs would be masked.
static long block_rows(const Attention *a, long row) {
    const long total = a->tokens * a->group, first = row - row % TILE_COLUMNS, end = min(first + TILE_COLUMNS, total);
    long segments = 1;
    for (long t = first / a->group; t < (end - 1) / a->group; t++) segments += a->starts[t] != a->starts[t + 1];
    return segments > 2 ? min(LANES, total - row) : row == first ? end - first : 0;
}

// List the keys that a block sees. A key stays open for as long as one token after another has it on its path.
static void list_keys(Block *b, const Attention *a) {
    const long first_token = b->first_row / a->group;
    for (long r = 0; r < TILE_COLUMNS; r++) b->tokens[r] = (b->first_row + min(r, b->rows - 1)) / a->group - first_token;
    const long *before = NULL, last = b->tokens[b->rows - 1];
    long count = 0, open_from = 0, open_to = 0;
    for (long t = 0; t <= last; t++) {
        const long *path = a->paths + a->starts[first_token + t];
        const long to = a->positions[first_token + t] + 1, from = a->window ? max(to - a->window, 0) : 0;
        for (long i = open_from; i < min(from, open_to); i++) b->keys[b->open[i]].last = t - 1;
        for (long i = max(to, open_from); i < open_to; i++) b->keys[b->open[i]].last = t - 1;
        for (long i = path == before ? open_to : from; i < to; i++) {
            const int is_open = open_from <= i && i < open_to;
            if (is_open && path[i] == before[i]) continue;
            if (is_open) b->keys[b->open[i]].last = t - 1;
            b->keys[count] = (Key){path[i], t, last};
            b->open[i] = count++;
        }
        before = path, open_from = from, open_to = to;
    }
    b->key_count = count;
}

// Return where one of a block's rows is in an array [tokens, kv heads, group].
INLINE long row_index(const Block *b, const Attention *a, long r) {
    const long row = b->first_row + r;
    return (row / a->group * a->kv_heads + b->head) * a->group + row % a->group;
}

// Copy a block's rows of `from`, scaled, into rows [rows, dim], and return their transpose, packed.
static Right gather_rows(const Block *b, const Attention *a, const float *from, long dim, float scale, float *rows,
                         float *packed) {
    for (long r = 0; r < b->rows; r++) scale_add(rows + r * dim, from + row_index(b, a, r) * dim, scale, NULL, dim);
    return pack(packed, (Right){rows, dim, COLUMN_MAJOR}, 0, dim, 0, b->rows);
}

// Fetch a chunk of keys and values, and compute its scores [keys, TILE_COLUMNS], neither capped nor masked.
static void score_chunk(Block *b, const Attention *a, Right queries, long first, long count) {
    for (long k = 0; k < count; k++) {
        const long at = b->keys[first + k].slot * a->kv_heads + b->head;
        const long ahead = b->keys[min(first + k + 12, b->key_count - 1)].slot * a->kv_heads + b->head;
        for (long i = 0; i < a->dim; i += 16) __builtin_prefetch(a->key + ahead * a->dim + i, 0, 2);
        for (long i = 0; i < a->value_dim; i += 16) __builtin_prefetch(a->value + ahead * a->value_dim + i, 0, 2);
        scale_add(b->chunk_keys + k * a->dim, a->key + at * a->dim, 1, NULL, a->dim);
        scale_add(b->chunk_values + k * a->value_dim, a->value + at * a->value_dim, 1, NULL, a->value_dim);
    }
    multiply((Product){count, round_up(b->rows, LANES), a->dim, {b->chunk_keys, a->dim, 1}, queries,
                       {b->scores, TILE_COLUMNS}, .scale = 1}, b->scratch);
}

// Return cap * tanh(scores / cap), or with no cap the scores.
INLINE vec capped(vec scores, float cap) {
    if (!cap) return scores;
    return cap - 2 * cap * sigmoid(scores * (-2 / cap));
}

INLINE vec masked(vec scores, Key key, ivec tokens) {
    return where((tokens >= (int)key.first) & (tokens <= (int)key.last), scores, splat(-INFINITY));
}

static void attend_block(Block *b, const Attention *a) {
    const long dim = a->value_dim;
    const float cap = a->softcap;
    const Right queries = gather_rows(b, a, a->query, a->dim, a->scale, b->queries, b->packed_queries);
    float highest[TILE_COLUMNS], total[TILE_COLUMNS], shrink[TILE_COLUMNS];
    for (long r = 0; r < TILE_COLUMNS; r++) {  // a sink is a key whose value is zero
        highest[r] = a->sinks ? a->sinks[b->head * a->group + (b->first_row + r) % a->group] : -1e30f;
        total[r] = a->sinks != NULL;
    }
    for (long first = 0; first < b->key_count; first += CHUNK_KEYS) {
        const long count = min(CHUNK_KEYS, b->key_count - first);
        score_chunk(b, a, queries, first, count);
        for (long r = 0; r < b->rows; r += LANES) {
            const ivec tokens = *(ivec *)(b->tokens + r);
            vec before = load(highest + r), high = before, sum = {0};
            for (long k = 0; k < count; k++) {
                float *at = b->scores + k * TILE_COLUMNS + r;
                const vec scores = masked(capped(load(at), cap), b->keys[first + k], tokens);
                store(at, scores), high = maximum(high, scores);
            }
            for (float *at = b->scores + r; at < b->scores + count * TILE_COLUMNS; at += TILE_COLUMNS) {
                const vec weights = exponential(load(at) - high);
                store(at, weights), sum += weights;
            }
            const vec factor = exponential(before - high);
            store(highest + r, high), store(shrink + r, factor), store(total + r, load(total + r) * factor + sum);
        }
        for (long r = 0; r < b->rows && first; r++) scale_add(b->sums + r * dim, b->sums + r * dim, shrink[r], NULL, dim);
        multiply((Product){b->rows, dim, count, {b->scores, 1, TILE_COLUMNS}, {b->chunk_values, dim, ROW_MAJOR},
                           {b->sums, dim}, {first ? b->sums : NULL, dim}, 1}, b->scratch);
    }
    for (long r = 0; r < b->rows; r++) {
        const long at = row_index(b, a, r);
        scale_add(a->output + at * dim, b->sums + r * dim, 1 / total[r], NULL, dim);
        a->logsumexp[at] = highest[r] + logf(total[r]);
    }
}

// Compute the output, and the log-sum-exp of each row's scores.
int attend(const Attention *a, long threads) {
    Block sized;
    const long own_floats = lay_out(&sized, a, NULL), vectors = ceil_div(a->tokens * a->group, LANES);
    float *memory = allocate(threads * own_floats);
    if (!memory) return OUT_OF_MEMORY;
#pragma omp parallel num_threads(threads)
    {
        Block b;
        lay_out(&b, a, memory + omp_get_thread_num() * own_floats);
#pragma omp for schedule(dynamic) nowait
        for (long item = 0; item < a->kv_heads * vectors; item++) {
            b.head = item / vectors, b.first_row = item % vectors * LANES;
            if ((b.rows = block_rows(a, b.first_row))) list_keys(&b, a), attend_block(&b, a);
        }
    }
    release(memory);
    return DONE;
}

// Add weights [keys, TILE_COLUMNS] @ rows [rows, dim] to the chunk's slots of grad [slots, kv heads, dim].
static void add_to_slots(Block *b, const Attention *a, long first, long count, const float *weights,
                         const float *rows, long dim, float *grad) {
    multiply((Product){count, dim, b->rows, {weights, TILE_COLUMNS, 1}, {rows, dim, ROW_MAJOR}, {b->chunk_grads, dim},
                       .scale = 1}, b->scratch);
    for (long k = 0; k < count; k++) {
        float *to = grad + (b->keys[first + k].slot * a->kv_heads + b->head) * dim;
        scale_add(to, b->chunk_grads + k * dim, 1, to, dim);
    }
}

static void attend_block_backward(Block *b, const Attention *a, const float *grad_output, float *grad_query,
                                  float *grad_key, float *grad_value) {
    const long dim = a->dim, value_dim = a->value_dim;
    const float cap = a->softcap;
    const Right queries = gather_rows(b, a, a->query, dim, a->scale, b->queries, b->packed_queries);
    const Right grads = gather_rows(b, a, grad_output, value_dim, 1, b->grads, b->packed_grads);
    float logsumexp[TILE_COLUMNS] = {0}, mean[TILE_COLUMNS] = {0};
    for (long r = 0; r < b->rows; r++) {
        const long at = row_index(b, a, r);
        logsumexp[r] = a->logsumexp[at], mean[r] = dot(b->grads + r * value_dim, a->output + at * value_dim, value_dim);
    }
    for (long first = 0; first < b->key_count; first += CHUNK_KEYS) {
        const long count = min(CHUNK_KEYS, b->key_count - first);
        score_chunk(b, a, queries, first, count);
        multiply((Product){count, round_up(b->rows, LANES), value_dim, {b->chunk_values, value_dim, 1}, grads,
                           {b->grad_scores, TILE_COLUMNS}, .scale = 1}, b->scratch);
        for (long k = 0; k < count; k++) for (long r = 0; r < b->rows; r += LANES) {
            const long at = k * TILE_COLUMNS + r;
            const vec scores = capped(load(b->scores + at), cap);
            const vec weights = exponential(masked(scores, b->keys[first + k], *(ivec *)(b->tokens + r)) - load(logsumexp + r));
            vec grad = weights * (load(b->grad_scores + at) - load(mean + r));
            if (cap) grad *= 1.0f - scores * scores / (cap * cap);
            store(b->scores + at, weights), store(b->grad_scores + at, grad);
        }
        multiply((Product){b->rows, dim, count, {b->grad_scores, 1, TILE_COLUMNS}, {b->chunk_keys, dim, ROW_MAJOR},
                           {b->sums, dim}, {first ? b->sums : NULL, dim}, 1}, b->scratch);
        add_to_slots(b, a, first, count, b->grad_scores, b->queries, dim, grad_key);
        add_to_slots(b, a, first, count, b->scores, b->grads, value_dim, grad_value);
    }
    for (long r = 0; r < b->rows; r++) scale_add(grad_query + row_index(b, a, r) * dim, b->sums + r * dim, a->scale, NULL, dim);
}

// The backward pass of `attend`, which adds to grad_key and grad_value [parts, slots, kv heads, dim or value dim].
//
// One thread computes a part of a head, so no two write to one place, and the sums have a fixed order.
int attend_backward(const Attention *a, const float *grad_output, float *grad_query, float *grad_key,
                    float *grad_value, long parts, long slots, long threads) {
    Block sized;
    const long own_floats = lay_out(&sized, a, NULL);
    float *memory = allocate(threads * own_floats);
    if (!memory) return OUT_OF_MEMORY;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long item = 0; item < a->kv_heads * parts; item++) {
        Block b = {.head = item / parts};
        lay_out(&b, a, memory + omp_get_thread_num() * own_floats);
        const long part = item % parts, offset = part * slots * a->kv_heads;
        for (; b.first_row < a->tokens * a->group; b.first_row += LANES) {
            if (b.first_row / TILE_COLUMNS % parts != part || !(b.rows = block_rows(a, b.first_row))) continue;
            list_keys(&b, a);
            attend_block_backward(&b, a, grad_output, grad_query, grad_key + offset * a->dim,
                                  grad_value + offset * a->value_dim);
        }
    }
    release(memory);
    return DONE;
}
