// Paged attention for float32 on a CPU, over the tiles that pages.py lays out. kernels.py builds it with
// HEADS, KV_HEADS, HEAD_DIM, BLOCK and PAGE (in floats) defined. It must keep NaNs, so no -ffast-math.

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

// LANES floats make a vector, and two vectors of sums for each of MOST_ROWS rows fit in the registers.
#if defined(__AVX512F__) && BLOCK % 16 == 0 && HEAD_DIM % 32 == 0
enum { LANES = 16, MOST_ROWS = 12 };
#elif defined(__AVX__)
enum { LANES = 8, MOST_ROWS = 6 };
#else
enum { LANES = 4, MOST_ROWS = 6 };
#endif
enum {
    TILE = BLOCK * HEAD_DIM,
    SHARING = HEADS / KV_HEADS,                               // query heads that read one KV head
    QUERIES = SHARING < MOST_ROWS ? MOST_ROWS / SHARING : 1,  // of a prompt, taken together
    ROWS = QUERIES * SHARING,                                 // a row is one head of one query
};
const int64_t scores_per_slot = ROWS;

typedef float Floats __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));

#define INLINE static inline __attribute__((always_inline))
#define AT(pointer) (*(Floats *)(pointer))
#define FOR(i, stop) for (int64_t i = 0; i < (stop); i++)
#define EACH_SUM _Pragma("GCC unroll 16") FOR(row, rows) _Pragma("GCC unroll 2") FOR(half, 2)

typedef struct {
    int64_t row, queries;
    int64_t position;  // of its first query, counted from the start of the first block that it reads
    int64_t table;     // where its blocks start in `tables`
} Request;

// One group's part of a pass. compiled_attention.py has the same fields.
typedef struct {
    int64_t tokens;
    const int64_t *blocks, *slots;  // where each token's KV goes
    int64_t requests;
    const Request *asking;
    const int64_t *tables;
    int64_t window, threads, room;
    float *scratch;  // `room` scores for each thread
    float scale;
} Pass;

INLINE Floats pick(Ints where, Floats yes, Floats no) {
    return (Floats)((where & (Ints)yes) | (~where & (Ints)no));
}

// For x <= 0. What is tiny becomes zero, since denormals are slow.
INLINE Floats power_of_two(Floats x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    Floats rounded = x + rounder, t = (x - (rounded - rounder)) * (float)M_LN2;
    Floats rest = 1.f / 24 + t * (1.f / 120 + t * (1.f / 720));  // the series for e to the t
    rest = 1 + t * (1 + t * (1.f / 2 + t * (1.f / 6 + t * rest)));
    return pick(x < -64, (Floats){0}, rest * (Floats)(((Ints)rounded + 127) << 23));
}

// Turns one row's scores, a vector in every `rows`, into weights. Returns their sum.
INLINE float weigh(const int rows, Floats *scores, int32_t vectors, int32_t position, int32_t window) {
    const Floats zeros = {0};
    Floats most = zeros - INFINITY, sums = zeros;
    Ints age;
    FOR(lane, LANES) age[lane] = position - (int32_t)lane;
    FOR(i, vectors) {
        // The mask is added to the scores and not put in their place, which would hide a NaN.
        Floats masked = scores[i * rows] += pick((age < 0) | (age >= window), zeros - INFINITY, zeros);
        most = pick(masked > most, masked, most);
        age -= LANES;
    }
    float best = -INFINITY, sum = 0;
#pragma omp simd reduction(max : best)
    FOR(lane, LANES) best = most[lane] > best ? most[lane] : best;
    FOR(i, vectors) sums += scores[i * rows] = power_of_two(scores[i * rows] - best);
#pragma omp simd reduction(+ : sum)
    FOR(lane, LANES) sum += sums[lane];
    return sum;
}

// `count` of a request's queries, from number `first` on, against one KV head. The last query fills the rows
// that are left over. A lone query waits for memory and not for arithmetic, so it fetches ahead.
INLINE void attend_rows(const int rows, const Pass *pass, const Request *request, int64_t first,
                        int64_t count, const float *keys, const float *queries, int64_t stride,
                        float *mixed) {
    int64_t position = request->position + first, first_row = request->row + first, query[ROWS];
    int64_t skipped = position >= pass->window ? (position - pass->window + 1) / BLOCK : 0;
    int64_t blocks = (position + count - 1) / BLOCK + 1 - skipped, vectors = blocks * (BLOCK / LANES);
    const int64_t *table = pass->tables + request->table + skipped;
    float scaled[ROWS][HEAD_DIM], totals[ROWS][HEAD_DIM], weights[ROWS];
    Floats sums[ROWS][2], *scores = (Floats *)(pass->scratch + omp_get_thread_num() * pass->room);

    FOR(row, rows) {
        query[row] = row / SHARING < count ? row / SHARING : count - 1;
        const float *source = queries + (first_row + query[row]) * stride + row % SHARING * HEAD_DIM;
        FOR(d, HEAD_DIM) scaled[row][d] = source[d] * (pass->scale * (float)M_LOG2E);
    }
    for (int64_t pair = 0; pair < vectors; pair += 2) {
        int64_t which[4];  // two for now and two for next
        const float *column[4];
        FOR(i, 4) {
            which[i] = pair + i < vectors ? pair + i : vectors - 1;
            column[i] = keys + table[which[i] * LANES / BLOCK] * PAGE + which[i] * LANES % BLOCK;
        }
        EACH_SUM sums[row][half] = (Floats){0};
        FOR(d, HEAD_DIM) {
            if (rows == SHARING) FOR(half, 2) __builtin_prefetch(column[2 + half] + d * BLOCK);
            EACH_SUM sums[row][half] += scaled[row][d] * AT(column[half] + d * BLOCK);
        }
        EACH_SUM scores[which[half] * rows + row] = sums[row][half];
    }
    position -= skipped * BLOCK;
    FOR(row, rows) weights[row] = weigh(rows, scores + row, vectors, position + query[row], pass->window);

    const float *values = keys + KV_HEADS * TILE;
    memset(totals, 0, rows * sizeof *totals);
    FOR(block, blocks) {
        const float *tile = values + table[block] * PAGE, *next = values + table[(block + 1) % blocks] * PAGE;
        for (int64_t d = 0; d < HEAD_DIM; d += 2 * LANES) {
            EACH_SUM sums[row][half] = AT(totals[row] + d + half * LANES);
            FOR(i, BLOCK / LANES) FOR(lane, LANES) {
                const float *weight = (float *)(scores + (block * (BLOCK / LANES) + i) * rows) + lane;
                const float *value = tile + (i * LANES + lane) * HEAD_DIM + d;
                const float *ahead = next + d * BLOCK + (i * LANES + lane) * 2 * LANES;
                if (rows == SHARING) FOR(half, 2) __builtin_prefetch(ahead + half * LANES);
                EACH_SUM sums[row][half] += weight[row * LANES] * AT(value + half * LANES);
            }
            EACH_SUM AT(totals[row] + d + half * LANES) = sums[row][half];
        }
    }
    FOR(row, count * SHARING) {
        float *target = mixed + ((first_row + query[row]) * HEADS + row % SHARING) * HEAD_DIM;
        FOR(d, HEAD_DIM) target[d] = totals[row][d] * (1 / weights[row]);
    }
}

// Writes the pass's KV, and then attends. `layer` is the layer's first key in block 0.
void attend(const Pass *pass, float *layer, const float *queries, int64_t query_stride, const float *keys,
            int64_t key_stride, const float *values, int64_t value_stride, float *mixed) {
#pragma omp parallel num_threads(pass->threads)
    {
#pragma omp for
        FOR(token, pass->tokens) FOR(head, KV_HEADS) {
            float *tile = layer + pass->blocks[token] * PAGE + head * TILE;
            int64_t slot = pass->slots[token];
            FOR(d, HEAD_DIM) tile[d * BLOCK + slot] = keys[token * key_stride + head * HEAD_DIM + d];
            memcpy(tile + KV_HEADS * TILE + slot * HEAD_DIM, values + token * value_stride + head * HEAD_DIM,
                   HEAD_DIM * sizeof(float));
        }
        FOR(number, pass->requests) {
            const Request *request = pass->asking + number;
#pragma omp for schedule(dynamic) collapse(2) nowait
            FOR(head, KV_HEADS) for (int64_t first = 0; first < request->queries; first += QUERIES) {
                int64_t count = request->queries - first < QUERIES ? request->queries - first : QUERIES;
                const float *own = layer + head * TILE, *asks = queries + head * SHARING * HEAD_DIM;
                float *answers = mixed + head * SHARING * HEAD_DIM;
                if (count == 1)  // apart, so that each is compiled for its own number of rows
                    attend_rows(SHARING, pass, request, first, 1, own, asks, query_stride, answers);
                else
                    attend_rows(ROWS, pass, request, first, count, own, asks, query_stride, answers);
            }
        }
    }
}
