// Flash attention over a paged KV cache, in bf16. layout.rs cuts a batch into tiles, and
// attention.rs defines HEAD_DIM, PAGE and each kernel's WARPS, ROWS, KEYS and STAGES.
//
// The query heads of one KV head are packed as rows, so that they share each read of the cache.
// A cache is [page][PAGE][kv_heads][HEAD_DIM]; a token of `qkv` is [heads + 2 kv_heads][HEAD_DIM].

typedef unsigned short bf16;

// One block's work for each KV head: some rows of one sequence, against a range of its keys.
struct Tile {
    int token, tokens;  // The sequence's queries in the batch.
    int cached;         // The keys before its first query.
    int page;           // Its start in the page table.
    int row;
    int key_begin, key_end;
    int part;  // Where its partial result goes, or -1 if it sees all its rows' keys.
};

// A decoding token whose keys were split into `parts` tiles.
struct Split {
    int token, part, parts;
};

constexpr int CHUNKS = HEAD_DIM / 8;  // 16-byte pieces of a row.
constexpr float MASKED = -1e30f;

// Rows are swizzled, so that the eight of one matrix lie in different banks.
DEVICE unsigned place(unsigned row, unsigned chunk) { return (row * CHUNKS + (chunk ^ row % 8)) * 16; }

// The place some rows and chunks on, in a form that leaves most of the sum to the compiler.
// `rows` must be a multiple of 8, and `chunks` must share no bit with the first place's chunk.
DEVICE unsigned moved(unsigned place, int rows, int chunks) {
    return (place ^ chunks % 8 * 16) + (rows * CHUNKS + chunks / 8 * 8) * 16;
}

// Online softmax: turns a strip's scores into weights, and rescales what was summed before.
// A lane holds two columns of every eight, in rows lane / 4 and lane / 4 + 8.
template <int COLUMNS>
DEVICE void soften(float (&scores)[COLUMNS][4], float (&sums)[CHUNKS][4], float (&most)[2],
                   float (&total)[2], float scale) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float top = most[half];
#pragma unroll
        for (int n = 0; n < COLUMNS; n++)
            top = fmaxf(top, fmaxf(scores[n][2 * half], scores[n][2 * half + 1]));
        top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
        top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
        const float shrink = exp2f((most[half] - top) * scale), shift = top * scale;
        most[half] = top;
        total[half] *= shrink;
#pragma unroll
        for (int at = 2 * half; at < 2 * half + 2; at++) {
#pragma unroll
            for (int n = 0; n < COLUMNS; n++)
                total[half] += scores[n][at] = exp2f(scores[n][at] * scale - shift);
#pragma unroll
            for (int d = 0; d < CHUNKS; d++) sums[d][at] *= shrink;
        }
    }
}

#define OPERANDS                                                                             \
    const Tile* __restrict__ tiles, const int* __restrict__ pages, const bf16* qkv,          \
    const bf16* keys, const bf16* values, bf16* out, float* parts, float* weights, int heads, \
    int kv_heads
#define PASS_OPERANDS tiles, pages, qkv, keys, values, out, parts, weights, heads, kv_heads

// Each warp owns strips of 16 rows. Blocks of KEYS keys and of their values alternate through a
// ring of STAGES buffers, which is refilled while the tensor cores work.
template <int WARPS, int ROWS, int KEYS, int STAGES> DEVICE void attend(OPERANDS) {
    constexpr int STRIPS = ROWS / WARPS / 16, PASS = 32 * WARPS / CHUNKS;
    const Tile tile = tiles[blockIdx.x / kv_heads];
    const int kv_head = blockIdx.x % kv_heads, group = heads / kv_heads;
    const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * STRIPS * 16;
    const int copy_row = threadIdx.x / CHUNKS, copy_chunk = threadIdx.x % CHUNKS;
    const int rows = tile.tokens * group;
    const unsigned queries = shared_start(), ring = queries + ROWS * CHUNKS * 16;
    const float scale = 1.44269504f * rsqrtf((float)HEAD_DIM);

    auto buffer = [&](int turn) { return ring + turn % STAGES * (KEYS * CHUNKS * 16); };
    auto fetch = [&](int turn) {
        const int begin = tile.key_begin + turn / 2 * KEYS, stride = kv_heads * HEAD_DIM;
        if (begin < tile.key_end) {
            const bf16* cache = (turn % 2 ? values : keys) + kv_head * HEAD_DIM + copy_chunk * 8;
#pragma unroll
            for (int start = 0; start < KEYS; start += PAGE) {
                const int page = pages[tile.page + min(begin + start, tile.key_end - 1) / PAGE];
                const bf16* from = cache + ((long long)page * PAGE + copy_row) * stride;
#pragma unroll
                for (int pass = 0; pass < PAGE; pass += PASS) {
                    const unsigned near = place(copy_row + pass % 8, copy_chunk);
                    const unsigned to = moved(near, start + pass / 8 * 8, 0);
                    const bool valid = start + pass < tile.key_end - begin - copy_row;
                    copy_async(buffer(turn) + to, from + pass * stride, valid);
                }
            }
        }
        commit_copies();
    };
    // Past the barrier this turn's buffer is full, and nobody still reads the last turn's.
    auto take = [&](int turn) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(turn + STAGES - 1);
        return buffer(turn);
    };

    for (int row = copy_row; row < ROWS; row += PASS) {
        const int packed = min(tile.row + row, rows - 1);
        const long long token = tile.token + packed / group;
        const long long head = token * (heads + 2 * kv_heads) + kv_head * group + packed % group;
        copy_async(queries + place(row, copy_chunk), qkv + head * HEAD_DIM + copy_chunk * 8, true);
    }
#pragma unroll
    for (int turn = 0; turn < STAGES - 1; turn++) fetch(turn);

    float sums[STRIPS][CHUNKS][4] = {}, total[STRIPS][2] = {}, most[STRIPS][2];
#pragma unroll
    for (int s = 0; s < STRIPS; s++) most[s][0] = most[s][1] = MASKED;
    auto own_row = [&](int s, int half) { return tile.row + first + 16 * s + 8 * half + lane / 4; };
    auto visible = [&](int row) { return min(tile.cached + row / group + 1, tile.key_end); };
    const int visible_to_all = visible(tile.row + first);
    // The row that this lane names, when a 16 x 16 block's quarters go down first or across first.
    const unsigned by_column = place(lane % 16, lane / 16);
    const unsigned by_row = place(lane / 16 * 8 + lane % 8, lane / 8 % 2);

    for (int begin = tile.key_begin, turn = 0; begin < tile.key_end; begin += KEYS, turn += 2) {
        float scores[STRIPS][KEYS / 8][4] = {};
        unsigned a[STRIPS][4], b[4];
        const unsigned key_block = take(turn);
#pragma unroll
        for (int d = 0; d < CHUNKS; d += 2) {
#pragma unroll
            for (int s = 0; s < STRIPS; s++)
                load_matrices(a[s], queries + moved(by_column, first + 16 * s, d));
#pragma unroll
            for (int n = 0; n < KEYS / 8; n += 2) {
                load_matrices(b, key_block + moved(by_row, 8 * n, d));
#pragma unroll
                for (int s = 0; s < STRIPS; s++) {
                    mma(scores[s][n], a[s], b[0], b[1]);
                    mma(scores[s][n + 1], a[s], b[2], b[3]);
                }
            }
        }
        const unsigned value_block = take(turn + 1);
#pragma unroll
        for (int s = 0; s < STRIPS; s++) {
            if (begin + KEYS > visible_to_all) {
#pragma unroll
                for (int at = 0; at < 4; at++) {
                    const int end = visible(own_row(s, at / 2)) - begin - lane % 4 * 2 - at % 2;
#pragma unroll
                    for (int n = 0; n < KEYS / 8; n++)
                        if (8 * n >= end) scores[s][n][at] = MASKED;
                }
            }
            soften(scores[s], sums[s], most[s], total[s], scale);
        }
#pragma unroll
        for (int n = 0; n < KEYS / 8; n += 2) {
#pragma unroll
            for (int at = 0; at < 4 * STRIPS; at++) {
                const float(&from)[4] = scores[at / 4][n + at / 2 % 2];
                a[at / 4][at % 4] = pack(from[at % 2 * 2], from[at % 2 * 2 + 1]);
            }
#pragma unroll
            for (int d = 0; d < CHUNKS; d += 2) {
                load_transposed(b, value_block + moved(by_column, 8 * n, d));
#pragma unroll
                for (int s = 0; s < STRIPS; s++) {
                    mma(sums[s][d], a[s], b[0], b[1]);
                    mma(sums[s][d + 1], a[s], b[2], b[3]);
                }
            }
        }
    }

#pragma unroll
    for (int at = 0; at < 2 * STRIPS; at++) {
        const int s = at / 2, half = at % 2, row = own_row(s, half);
        float sum = total[s][half];
        sum += __shfl_xor_sync(~0u, sum, 1);
        sum += __shfl_xor_sync(~0u, sum, 2);
        if (row >= rows) continue;
        const bool whole = tile.part < 0;
        const long long token = whole ? tile.token + row / group : tile.part;
        const long long head = token * heads + kv_head * group + row % group;
        if (!whole && lane % 4 == 0) weights[head] = most[s][half] * scale + log2f(sum);
#pragma unroll
        for (int d = 0; d < CHUNKS; d++) {
            const long long pair = head * (HEAD_DIM / 2) + 4 * d + lane % 4;
            const float2 mean = {sums[s][d][2 * half] / sum, sums[s][d][2 * half + 1] / sum};
            if (whole) ((unsigned*)out)[pair] = pack(mean.x, mean.y);
            else ((float2*)parts)[pair] = mean;
        }
    }
}

KERNEL(32 * PREFILL_WARPS) prefill(OPERANDS) {
    attend<PREFILL_WARPS, PREFILL_ROWS, PREFILL_KEYS, PREFILL_STAGES>(PASS_OPERANDS);
}

KERNEL(32 * DECODE_WARPS) decode(OPERANDS) {
    attend<DECODE_WARPS, DECODE_ROWS, DECODE_KEYS, DECODE_STAGES>(PASS_OPERANDS);
}

// Averages the partial results of one head of a split token. `weights` are base-2 logarithms.
KERNEL(32) merge(const Split* splits, const float* parts, const float* weights, bf16* out, int heads) {
    constexpr int PAIRS = HEAD_DIM / 2, OWN = PAIRS / 32;
    const Split split = splits[blockIdx.x / heads];
    const int head = blockIdx.x % heads, lane = threadIdx.x;
    auto slot = [&](int part) { return (long long)(split.part + part) * heads + head; };

    float top = MASKED, total = 0;
    for (int part = lane; part < split.parts; part += 32) top = fmaxf(top, weights[slot(part)]);
    for (int apart = 16; apart; apart /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, apart));

    float2 sums[OWN] = {};
#pragma unroll 8
    for (int part = 0; part < split.parts; part++) {
        const float weight = exp2f(weights[slot(part)] - top);
        total += weight;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            const float2 mean = ((const float2*)parts)[slot(part) * PAIRS + 32 * i + lane];
            sums[i].x += weight * mean.x, sums[i].y += weight * mean.y;
        }
    }
    unsigned* pairs = (unsigned*)out + ((long long)split.token * heads + head) * PAIRS;
#pragma unroll
    for (int i = 0; i < OWN; i++) pairs[32 * i + lane] = pack(sums[i].x / total, sums[i].y / total);
}
