// The kernels between the GEMMs, and those that prepare memory. Rows are bf16, and their widths
// count vectors of eight values. Unless a kernel says otherwise, a block does one row.

#define EACH(index, count) for (int index = threadIdx.x; index < (count); index += blockDim.x)
#define EIGHT(index) _Pragma("unroll") for (int index = 0; index < 8; index++)
#define GRID_EACH(index, count)                                                               \
    for (long long index = (long long)blockIdx.x * blockDim.x + threadIdx.x; index < (count); \
         index += (long long)gridDim.x * blockDim.x)

struct Vector {
    float at[8];
};

DEVICE Vector widen(uint4 bits) {
    const unsigned pairs[4] = {bits.x, bits.y, bits.z, bits.w};
    Vector vector;
    EIGHT(i) vector.at[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16);
    return vector;
}

DEVICE uint4 narrow(const Vector& vector) {
    const float* at = vector.at;
    return uint4{pack(at[0], at[1]), pack(at[2], at[3]), pack(at[4], at[5]), pack(at[6], at[7])};
}

// MurmurHash3's finaliser.
DEVICE unsigned scramble(unsigned x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// Combines one value from each of a block's threads, and gives all of them the result.
template <class Join> DEVICE float across_block(float value, Join join) {
    __shared__ float warps[32];
    for (int apart = 16; apart; apart /= 2) value = join(value, __shfl_xor_sync(~0u, value, apart));
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = warps[0];
    for (int warp = 1; warp < blockDim.x / 32; warp++) value = join(value, warps[warp]);
    return value;
}

KERNEL(1024) nothing() {}

// Random values, since a GPU that multiplies zeros draws less power and runs faster. In bf16 they
// are bell-shaped with variance 1. In fp8 (e4m3) their sizes are from 1/8 to 2.
KERNEL(1024) fill(unsigned* words, long long count, int fp8) {
    auto bell = [](unsigned x) {
        return ((x & 255) + (x >> 8 & 255) + (x >> 16 & 255) + (x >> 24) - 510.0f) / 147.8f;
    };
    GRID_EACH(i, count) {
        const unsigned bits = scramble((unsigned)i + 0x9e3779b9u * (unsigned)(1 + (i >> 32)));
        words[i] = fp8 ? (bits & 0x9f9f9f9fu) | 0x20202020u : pack(bell(bits), bell(scramble(bits)));
    }
}

// Reads memory and leaves no dirty lines. Each warp's checksum keeps the reads from being dropped.
KERNEL(1024) scan(const uint4* vectors, long long count, unsigned* checksums) {
    unsigned sum = 0;
#pragma unroll 4
    GRID_EACH(i, count) {
        const uint4 bits = vectors[i];
        sum ^= bits.x ^ bits.y ^ bits.z ^ bits.w;
    }
    for (int apart = 16; apart; apart /= 2) sum ^= __shfl_xor_sync(~0u, sum, apart);
    if (threadIdx.x % 32 == 0) checksums[(blockIdx.x * blockDim.x + threadIdx.x) / 32] = sum;
}

// residual += stream, then stream = RMSNorm(residual).
KERNEL(1024) add_rms_norm(uint4* stream, uint4* residual, const uint4* gains, int width) {
    const long long row = (long long)blockIdx.x * width;
    float squares = 0;
    EACH(v, width) {
        Vector sum = widen(residual[row + v]), added = widen(stream[row + v]);
        EIGHT(i) sum.at[i] += added.at[i], squares += sum.at[i] * sum.at[i];
        residual[row + v] = narrow(sum);
    }
    squares = across_block(squares, [](float a, float b) { return a + b; });
    const float scale = rsqrtf(squares / (8 * width) + 1e-5f);
    EACH(v, width) {
        Vector normed = widen(residual[row + v]), gain = widen(gains[v]);
        EIGHT(i) normed.at[i] *= scale * gain.at[i];
        stream[row + v] = narrow(normed);
    }
}

// Rotates the first `heads` heads of a token in place: its queries and its keys.
// `places` has each token's position and cache slot.
KERNEL(1024) rope(uint4* qkv, const int* places, int heads, int head_width, int width) {
    __shared__ float sines[128], cosines[128];
    const int position = places[2 * blockIdx.x], half = head_width / 2;
    // The angle is position / 10000^(i / pairs), here in half turns.
    EACH(i, 8 * half) {
        const float half_turns = 0.31830989f * position * exp2f(-13.2877124f * i / (8 * half));
        sincospif(half_turns, &sines[i], &cosines[i]);
    }
    __syncthreads();
    EACH(pair, heads * half) {
        const int head = pair / half, v = pair % half;
        uint4* from = qkv + (long long)blockIdx.x * width + head * head_width + v;
        const Vector x = widen(from[0]), y = widen(from[half]);
        Vector low, high;
        EIGHT(i) {
            low.at[i] = x.at[i] * cosines[8 * v + i] - y.at[i] * sines[8 * v + i];
            high.at[i] = y.at[i] * cosines[8 * v + i] + x.at[i] * sines[8 * v + i];
        }
        from[0] = narrow(low), from[half] = narrow(high);
    }
}

// Copies the keys and values at the end of a token's row to its slot in the cache.
KERNEL(1024) store(const uint4* qkv, const int* places, uint4* keys, uint4* values, int kv_width,
                   int width) {
    const uint4* own = qkv + (blockIdx.x + 1ll) * width - 2 * kv_width;
    const long long slot = (long long)places[2 * blockIdx.x + 1] * kv_width;
    EACH(v, kv_width) {
        const uint4 key = own[v], value = own[kv_width + v];
        keys[slot + v] = key, values[slot + v] = value;
    }
}

// out = SiLU(gate) * up, where a row of `both` is the gate and then the up projection.
KERNEL(1024) silu_and_multiply(uint4* out, const uint4* both, int width) {
    const long long row = (long long)blockIdx.x * width;
    EACH(v, width) {
        Vector gate = widen(both[2 * row + v]), up = widen(both[2 * row + width + v]);
        EIGHT(i) up.at[i] *= gate.at[i] / (1 + expf(-gate.at[i]));
        out[row + v] = narrow(up);
    }
}

// A row of `out` is the mean of `each` picked rows: an embedding, or the sum over experts.
KERNEL(1024) gather(uint4* out, const uint4* rows, const int* picks, int each, int width) {
    EACH(v, width) {
        Vector mean = {};
#pragma unroll 4
        for (int pick = 0; pick < each; pick++) {
            const Vector row = widen(rows[(long long)picks[blockIdx.x * each + pick] * width + v]);
            EIGHT(i) mean.at[i] += row.at[i] / each;
        }
        out[(long long)blockIdx.x * width + v] = narrow(mean);
    }
}

// Draws a token from the softmax of a row of logits: the greatest after adding Gumbel noise.
KERNEL(1024) sample(int* tokens, const uint4* logits, int width) {
    const long long row = (long long)blockIdx.x * width;
    float best = -1e30f;
    int token = 0;
    EACH(v, width) {
        const Vector logit = widen(logits[row + v]);
        EIGHT(i) {
            const float uniform = ((scramble(8 * (row + v) + i) >> 16) + 0.5f) / 65536;
            const float score = logit.at[i] - logf(-logf(uniform));
            if (score > best) best = score, token = 8 * v + i;
        }
    }
    if (best == across_block(best, [](float a, float b) { return fmaxf(a, b); }))
        tokens[blockIdx.x] = token;
}
