// Matrix products, blocked as in Goto and van de Geijn, 2008, https://doi.org/10.1145/1356052.1356053.
//
// A decoding pass reads each weight from memory for just a few rows. So unlike a BLAS, this fetches the next block
// of weights while it computes with the present one. One packed copy of a weight serves the backward pass too.
#pragma once

#include "vector.h"

#define BLOCK_DEPTH 768
#define BLOCK_COLUMNS (2 * TILE_COLUMNS)
#define BLOCK_FLOATS (BLOCK_DEPTH * BLOCK_COLUMNS)  // the scratch memory that a thread needs for a product
#define MANY_ROWS 96

// How the right operand [depth, columns] lies in memory.
typedef enum {
    ROW_MAJOR,          // [depth][stride]
    COLUMN_MAJOR,       // [columns][stride]
    PACKED,             // [columns / LANES][stride][LANES], padded with zeros
    PACKED_TRANSPOSED,  // its transpose is packed
} Layout;

typedef struct { const float *data; long row, column; } Left;  // with its two strides
typedef struct { const float *data; long stride; Layout layout; } Right;
typedef struct { float *data; long stride; } Rows;

// out = scale * left @ right + plus. `plus` may be missing, may be `out`, or with a stride of 0 may be a bias.
typedef struct {
    long rows, columns, depth;
    Left left;
    Right right;
    Rows out, plus;
    float scale;
} Product;

typedef struct {
    Left left;
    const float *right;
    long depth, right_vector, right_step;  // the strides from one vector of columns, and one depth, to the next
    Rows out, plus;
    float scale;
    const char *ahead;  // what to prefetch: a stream for each vector, which moves on after two depths
    long ahead_vector, ahead_step;
} Tile;

INLINE void add_outer_product(int rows, int vectors, vec sums[][TILE_VECTORS], const float *left, long left_row,
                              const float *right, long right_vector) {
    vec columns[TILE_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) columns[v] = load(right + v * right_vector);
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += left[r * left_row] * columns[v];
}

INLINE void multiply_tile_of(int rows, int vectors, const Tile *tile) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++) {
        sums[r][v] = splat(0);
        __builtin_prefetch(tile->out.data + r * tile->out.stride + v * LANES, 1, 2);
    }
    const float *left = tile->left.data, *right = tile->right;
    const char *ahead = tile->ahead;
    for (long pairs = tile->depth / 2; pairs; pairs--, ahead += tile->ahead_step) {
        UNROLLED for (int v = 0; v < vectors; v++) __builtin_prefetch(ahead + v * tile->ahead_vector, 0, 2);
        UNROLLED for (int i = 0; i < 2; i++, left += tile->left.column, right += tile->right_step)
            add_outer_product(rows, vectors, sums, left, tile->left.row, right, tile->right_vector);
    }
    if (tile->depth % 2) add_outer_product(rows, vectors, sums, left, tile->left.row, right, tile->right_vector);
    const Rows out = tile->out, plus = tile->plus;
    const float scale = tile->scale;
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++) {
        vec before = plus.data ? load(plus.data + r * plus.stride + v * LANES) : splat(0);
        store(out.data + r * out.stride + v * LANES, sums[r][v] * scale + before);
    }
}

// Each shape has code of its own, so that its sums stay in registers.
static __attribute__((noinline)) void multiply_tile(long rows, long vectors, const Tile *tile) {
#define SHAPE(r, v) case 8 * r + v: if (v <= TILE_VECTORS) multiply_tile_of(r, v, tile); break;
#define SHAPES(r) SHAPE(r, 1) SHAPE(r, 2) SHAPE(r, 3) SHAPE(r, 4)
    switch (8 * rows + vectors) { SHAPES(1) SHAPES(2) SHAPES(3) SHAPES(4) SHAPES(5) SHAPES(6) }
}

// Compute a tile whose last vector would reach past the end of the output's rows.
static void multiply_ragged_tile(long rows, long columns, Tile tile) {
    float whole[TILE_ROWS][TILE_COLUMNS];
    const Rows out = tile.out, plus = tile.plus;
    tile.out = (Rows){whole[0], TILE_COLUMNS}, tile.plus.data = NULL;
    multiply_tile(rows, ceil_div(columns, LANES), &tile);
    for (long r = 0; r < rows; r++)
        scale_add(out.data + r * out.stride, whole[r], 1, plus.data ? plus.data + r * plus.stride : NULL, columns);
}

// Write the transpose of from [rows, columns], padded with zeros to a square of LANES, to `to`.
static void transpose_square(Rows to, const float *from, long stride, long rows, long columns) {
    vec square[LANES];
    if (rows >= LANES && columns >= LANES) {
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(from + i * stride);
    } else {
        for (int i = 0; i < LANES; i++) square[i] = i < rows ? load_some(from + i * stride, columns) : splat(0);
    }
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++) store(to.data + i * to.stride, square[i]);
}

// Copy the block of `right` that starts at depth k and column c into the packed layout.
static Right pack(float *packed, Right right, long k, long depth, long c, long columns) {
    const long stride = round_up(depth, LANES);
    for (long i = 0; i < depth && right.layout == ROW_MAJOR; i++)
        for (long j = 0; j < columns; j += LANES)
            store(packed + j * stride + i * LANES, load_some(right.data + (k + i) * right.stride + c + j, columns - j));
    for (long j = 0; j < columns && right.layout == COLUMN_MAJOR; j += LANES)
        for (long i = 0; i < depth; i += LANES)
            transpose_square((Rows){packed + j * stride + i * LANES, LANES},
                             right.data + (c + j) * right.stride + k + i, right.stride, columns - j, depth - i);
    for (long i = 0; i < depth && right.layout == PACKED_TRANSPOSED; i += LANES)
        for (long j = 0; j < columns; j += LANES)
            transpose_square((Rows){packed + j * stride + i * LANES, LANES},
                             right.data + (k + i) * right.stride + (c + j) * LANES, LANES, LANES, LANES);
    return (Right){packed, stride, PACKED};
}

// Compute some rows and columns of a product on this thread. The first column is a multiple of LANES.
static void multiply_part(const Product *p, long first_row, long rows, long first_column, long end, float *scratch) {
    if (rows <= 0) return;
    const long tiles = ceil_div(rows, TILE_ROWS), short_tile = rows / tiles, tall_tiles = rows % tiles;
    const long block_depth = round_up(ceil_div(p->depth, ceil_div(p->depth, BLOCK_DEPTH)), LANES);
    const long block_columns = rows < MANY_ROWS ? TILE_COLUMNS : BLOCK_COLUMNS;
    for (long c = first_column; c < end; c += block_columns) for (long k = 0; k < p->depth; k += block_depth) {
        const long columns = min(block_columns, end - c), depth = min(block_depth, p->depth - k);
        Tile tile = {.left = p->left, .depth = depth, .right_step = LANES, .scale = p->scale};
        const float *block, *next = NULL;
        if (p->right.layout == PACKED) {
            block = p->right.data + c * p->right.stride + k * LANES;
            next = k + depth < p->depth ? block + depth * LANES : p->right.data + (c + columns) * p->right.stride;
            tile.right_vector = p->right.stride * LANES;
        } else if (p->right.layout == ROW_MAJOR && columns % LANES == 0 && min(rows, depth) <= MANY_ROWS) {
            block = p->right.data + k * p->right.stride + c;  // too little use to repay a copy
            tile.right_vector = LANES, tile.right_step = p->right.stride;
        } else {
            Right packed = pack(scratch, p->right, k, depth, c, columns);
            block = packed.data, tile.right_vector = packed.stride * LANES;
        }
        // Between them, the tiles prefetch the next block of weights at an even pace.
        tile.ahead_vector = next ? tile.right_vector * sizeof(float) : 0;
        tile.ahead_step = next ? ceil_div(2 * LANES * sizeof(float), tiles) : 0;
        const long ahead_tile = min(tile.ahead_step * (depth / 2), depth * LANES * sizeof(float) / tiles);
        const Rows plus = k ? p->out : p->plus;
        for (long t = 0, r = first_row, height; t < tiles; t++, r += height) {
            height = short_tile + (t < tall_tiles);
            tile.left.data = p->left.data + r * p->left.row + k * p->left.column;
            for (long j = 0; j < columns; j += TILE_COLUMNS) {
                const long width = min(TILE_COLUMNS, columns - j), offset = j / LANES * tile.right_vector;
                tile.right = block + offset;
                tile.ahead = next ? (const char *)(next + offset) + t * ahead_tile : (const char *)tile.left.data;
                tile.out = (Rows){p->out.data + r * p->out.stride + c + j, p->out.stride};
                tile.plus = (Rows){plus.data ? plus.data + r * plus.stride + c + j : NULL, plus.stride};
                if (width % LANES) multiply_ragged_tile(height, width, tile);
                else multiply_tile(height, width / LANES, &tile);
            }
        }
    }
}

// Compute a whole product on this thread.
static void multiply(Product p, float *scratch) { multiply_part(&p, 0, p.rows, 0, p.columns, scratch); }

// Compute this thread's share of a product. Threads divide the columns, unless there are few, or many rows.
static void multiply_share(Product p, float *scratch) {
    const long threads = omp_get_num_threads(), thread = omp_get_thread_num(), vectors = ceil_div(p.columns, LANES);
    long down = threads;
    while (threads % down || (down > 1 && p.rows < 2 * MANY_ROWS * down && vectors * down >= 2 * threads)) down--;
    const long across = threads / down, i = thread / across, j = thread % across;
    const long first_row = p.rows * i / down, end = min(vectors * (j + 1) / across * LANES, p.columns);
    multiply_part(&p, first_row, p.rows * (i + 1) / down - first_row, vectors * j / across * LANES, end, scratch);
}
