// Vectors of floats in the extensions that GCC and Clang share, so that one source serves AVX-512, AVX2 and NEON.
#pragma once

#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

// A tile of sums, TILE_ROWS by TILE_VECTORS, has to fit in the registers beside its operands.
#if defined(__AVX512F__)
#define LANES 16
#define TILE_VECTORS 4
#define ZIP(i) i, i + 16, i + 1, i + 17, i + 2, i + 18, i + 3, i + 19, i + 4, i + 20, i + 5, i + 21, i + 6, i + 22, i + 7, i + 23
#elif defined(__AVX2__)
#define LANES 8
#define TILE_VECTORS 2
#define ZIP(i) i, i + 8, i + 1, i + 9, i + 2, i + 10, i + 3, i + 11
#else
#define LANES 4
#define TILE_VECTORS 4
#define ZIP(i) i, i + 4, i + 1, i + 5
#endif
#define TILE_ROWS 6
#define TILE_COLUMNS (TILE_VECTORS * LANES)

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }
INLINE long round_up(long a, long b) { return ceil_div(a, b) * b; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec load(const float *from) { return *(const vec *)from; }
INLINE void store(float *to, vec x) { *(vec *)to = x; }
INLINE vec where(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec maximum(vec a, vec b) { return where(a > b, a, b); }

// Load the first `count` floats, or a whole vector if there are more. The other lanes are zero.
INLINE vec load_some(const float *from, long count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    float lanes[LANES] = {0};
    memcpy(lanes, from, count * sizeof(float));
    return load(lanes);
}

// Store the first `count` lanes, or all if there are fewer.
INLINE void store_some(float *to, vec x, long count) {
    if (__builtin_expect(count >= LANES, 1)) {
        store(to, x);
    } else {
        float lanes[LANES];
        store(lanes, x);
        memcpy(to, lanes, count * sizeof(float));
    }
}

INLINE float sum_lanes(vec x) {
    UNROLLED for (int width = LANES; width > 1; width /= 2) x = SHUFFLE(x, x, ZIP(0)) + SHUFFLE(x, x, ZIP(LANES / 2));
    return x[0];
}

INLINE float max_lanes(vec x) {
    UNROLLED for (int width = LANES; width > 1; width /= 2)
        x = maximum(SHUFFLE(x, x, ZIP(0)), SHUFFLE(x, x, ZIP(LANES / 2)));
    return x[0];
}

INLINE float dot(const float *a, const float *b, long count) {
    vec sum = {0};
    for (long i = 0; i < count; i += LANES) sum += load_some(a + i, count - i) * load_some(b + i, count - i);
    return sum_lanes(sum);
}

// Set to = from * scale + plus, where `plus` may be NULL. The arrays may be the same.
INLINE void scale_add(float *to, const float *from, float scale, const float *plus, long count) {
    for (long i = 0; i < count; i += LANES) {
        vec x = load_some(from + i, count - i) * scale;
        if (plus) x += load_some(plus + i, count - i);
        store_some(to + i, x, count - i);
    }
}

// Compute e^x to the last bit or two, and keep NaN. Below e^-60 it gives zero, since denormal numbers are slow.
INLINE vec exponential(vec x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    x = where(x > 88.0f, splat(88.0f), x);
    vec shifted = x * 1.44269504f + rounder, power = shifted - rounder;
    vec rest = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2, in two parts
    vec series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    UNROLLED for (int i = 0; i < 7; i++) series = series * rest + terms[i];
    vec two_to_power = (vec)((((ivec)shifted + 127) & 255) << 23);
    return where(x < -60.0f, splat(0), series * two_to_power);
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exponential(-x)); }

// Transpose a square of LANES vectors in place.
INLINE void transpose(vec square[LANES]) {
    UNROLLED for (int width = LANES; width > 1; width /= 2) {
        vec zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], ZIP(0));
            zipped[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], ZIP(LANES / 2));
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
}

// Allocate floats that start on a cache line. A kernel that gets NULL returns OUT_OF_MEMORY.
//
// glibc cannot reuse a block from posix_memalign for the next of its size, so the heap would grow with each layer.
INLINE float *allocate(long count) {
    char *block = malloc(count * sizeof(float) + 64);
    if (!block) return NULL;
    char **aligned = (char **)(block + 64 - (size_t)block % 64);
    aligned[-1] = block;
    return (float *)aligned;
}
INLINE void release(float *memory) { free(((char **)memory)[-1]); }
enum { DONE, OUT_OF_MEMORY };

// Return the next `count` floats of an allocation, and move on by whole cache lines.
INLINE float *take(float **next, long count) {
    float *taken = *next;
    *next += round_up(count, 16);
    return taken;
}
