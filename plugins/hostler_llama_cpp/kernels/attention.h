// Attention that reads each key once for all the queries that use it.
//
// ggml reads a key again for every query head, and below 64 tokens it goes key by key. Here the
// queries of some tokens of one sequence, for all heads of a group, pass over the cache together,
// a tile of keys at a time, with a running softmax.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

#include "ggml_private.h"
#include "vector.h"

namespace attention {

constexpr int TILE = 32; // keys
constexpr int MAX_WIDTH = 256;
constexpr int MAX_QUERIES = 96; // of one head of the cache
constexpr int MAX_QUERIES_OF_ALL_HEADS = 128;
constexpr int FEW_QUERIES = LANES / 2; // more than these lie in the lanes of vectors
constexpr uint16_t MASKED = 0xFC00;    // minus infinity, as a half
constexpr float LOWEST = -1e30F; // finite, since the difference of two infinities is no number

struct Operands {
    const ggml_tensor *queries, *keys, *values, *mask, *sinks, *cache_rows;
    float scale, alibi, cap;
    int key_width, value_width, group, columns;

    explicit Operands(const ggml_tensor* op)
        : queries(op->src[0]), keys(op->src[1]), values(op->src[2]), mask(op->src[3]),
          sinks(op->src[4]), cache_rows(op->src[5]), scale(parameter(op, 0)),
          alibi(parameter(op, 1)), cap(parameter(op, 2)), key_width(int(keys->ne[0])),
          value_width(int(values->ne[0])), group(int(queries->ne[2] / keys->ne[2])),
          columns(int(cache_rows != nullptr ? cache_rows->ne[0] : keys->ne[1])) {}

    static float parameter(const ggml_tensor* op, int index) {
        float value = 0;
        std::memcpy(&value, &op->op_params[index], sizeof value);
        return value;
    }

    const uint16_t* mask_of(int slice, int token) const {
        return row_of<uint16_t>(mask, token, 0, slice % mask->ne[3]);
    }
};

// Tokens that go together. Query n is head n % group of token n / group.
struct Span {
    int slice, first, count;
};

// Heads of the cache that go together. They lie side by side in a row, and memory is read faster
// row by row than head by head.
struct Heads {
    int first, count;
};

// For each query: its highest score, the sum of its weights, and then the weighted sum of values.
constexpr int HIGHEST = 0, TOTAL = 1, OUTPUT = 2;

struct Tile {
    int count = 0;
    int columns[TILE], rows[TILE];
    bool is_partly_masked[TILE];
    alignas(64) float keys[TILE * MAX_WIDTH];
    alignas(64) float values[TILE * MAX_WIDTH];
};

// For what is too large for a stack, whose size the user may have limited.
template <typename T>
T& of_this_thread() {
    thread_local const auto kept = std::make_unique<T>();
    return *kept;
}

inline void unpack(ggml_type type, const char* row, int width, float* to) {
    if (type == GGML_TYPE_F16) {
        for (int i = 0; i < width; i += LANES) {
            store(to + i, load(reinterpret_cast<const uint16_t*>(row) + i));
        }
        return;
    }
    for (int i = 0; i < width; i += LANES) {
        const BlockQ8& block = reinterpret_cast<const BlockQ8*>(row)[i / BLOCK];
        store(to + i, load(block.values + i % BLOCK) * from_half(block.scale));
    }
}

// Each query lies along the lanes, so a score is a dot product.
class FewQueries {
  public:
    FewQueries(const Operands& in, const Span& span, int head, int /*place*/, float* state)
        : in_(in), span_(span), count_(span.count * in.group), state_(state) {
        for (int n = 0; n < count_; n++) {
            const int token = span.first + n / in.group;
            queries_[n] =
                row_of<float>(in.queries, token, head * in.group + n % in.group, span.slice);
            std::fill_n(state_of(n), OUTPUT + in.value_width, 0.0F);
            state_of(n)[HIGHEST] = LOWEST;
        }
    }

    void add(const Tile& tile) {
        alignas(64) float weights[TILE];
        for (int n = 0; n < count_; n++) {
            score(tile, n, weights);
            float* state = state_of(n);
            Floats highest = broadcast(state[HIGHEST]);
            for (int key = 0; key < TILE; key += LANES) {
                highest = larger(highest, load(weights + key));
            }
            const float top = largest_of(highest);
            const Floats fading = exp_of(broadcast(state[HIGHEST] - top));
            Floats total = {};
            for (int key = 0; key < TILE; key += LANES) {
                store(weights + key, exp_of(load(weights + key) - top));
                total += load(weights + key);
            }
            state[HIGHEST] = top;
            state[TOTAL] = state[TOTAL] * fading[0] + sum_of(total);
            int i = 0;
            for (; i + 64 <= in_.value_width; i += 64) {
                add_values<64 / LANES>(tile, weights, fading, i, state + OUTPUT);
            }
            for (; i < in_.value_width; i += LANES) {
                add_values<1>(tile, weights, fading, i, state + OUTPUT);
            }
        }
    }

    void finish() {}

  private:
    float* state_of(int n) const { return state_ + ptrdiff_t(n) * (OUTPUT + in_.value_width); }

    void score(const Tile& tile, int n, float* scores) const {
        for (int first = 0; first < tile.count; first += LANES) {
            Floats sums[LANES] = {};
            for (int i = 0; i < in_.key_width; i += LANES) {
                const Floats query = load(queries_[n] + i);
                for (int key = 0; key < LANES; key++) {
                    const float* row = tile.keys + ptrdiff_t(first + key) * in_.key_width;
                    sums[key] = multiply_add(query, load(row + i), sums[key]);
                }
            }
            const Floats scaled = sums_of(sums) * in_.scale;
            store(scores + first, in_.cap != 0 ? tanh_of(scaled / in_.cap) * in_.cap : scaled);
        }
        const uint16_t* mask = in_.mask_of(span_.slice, span_.first + n / in_.group);
        for (int key = 0; key < tile.count; key++) {
            if (tile.is_partly_masked[key]) {
                scores[key] += from_half(mask[tile.columns[key]]);
            }
        }
        std::fill(scores + tile.count, scores + TILE, -INFINITY);
    }

    template <int VECTORS>
    void add_values(const Tile& tile, const float* weights, Floats fading, int i,
                    float* out) const {
        Floats sums[VECTORS];
        for (int v = 0; v < VECTORS; v++) {
            sums[v] = load(out + i + v * LANES) * fading;
        }
        for (int key = 0; key < tile.count; key++) {
            const float* row = tile.values + ptrdiff_t(key) * in_.value_width + i;
            for (int v = 0; v < VECTORS; v++) {
                sums[v] = multiply_add(broadcast(weights[key]), load(row + v * LANES), sums[v]);
            }
        }
        for (int v = 0; v < VECTORS; v++) {
            store(out + i + v * LANES, sums[v]);
        }
    }

    const Operands& in_;
    const Span span_;
    const int count_;
    float* const state_;
    const float* queries_[FEW_QUERIES] = {};
};

// Each lane is another query. So nothing is transposed, and the softmax needs no sum across lanes.
class ManyQueries {
  public:
    // Heads that go together have a `place` each in the thread's buffers.
    ManyQueries(const Operands& in, const Span& span, int head, int place, float* state)
        : in_(in), span_(span), count_(span.count * in.group),
          vectors_((count_ + LANES - 1) / LANES), state_(state),
          queries_(of_this_thread<Buffers>().queries + place * in.key_width * vectors_),
          outputs_(of_this_thread<Buffers>().outputs + place * in.value_width * vectors_) {
        std::fill_n(queries_, in.key_width * vectors_, Floats{});
        std::fill_n(outputs_, in.value_width * vectors_, Floats{});
        std::fill_n(highest_, vectors_, broadcast(LOWEST));
        std::fill_n(totals_, vectors_, Floats{});
        for (int n = 0; n < count_; n++) {
            const int token = span.first + n / in.group;
            const auto* query =
                row_of<float>(in.queries, token, head * in.group + n % in.group, span.slice);
            for (int i = 0; i < in.key_width; i++) {
                queries_[i * vectors_ + n / LANES][n % LANES] = query[i] * in.scale;
            }
        }
    }

    void add(const Tile& tile) {
        const int padded = (tile.count + LANES - 1) / LANES * LANES;
        std::fill_n(weights_, padded * vectors_, Floats{});
        add_product({tile.keys, in_.key_width, 1, padded, in_.key_width}, queries_, weights_);
        cap_and_mask(tile);
        for (int v = 0; v < vectors_; v++) {
            Floats top = highest_[v];
            for (int key = 0; key < tile.count; key++) {
                top = larger(top, weights_[key * vectors_ + v]);
            }
            // After the first few tiles the highest scores seldom change.
            if (any_is_larger(top, highest_[v])) {
                const Floats fading = exp_of(highest_[v] - top);
                for (int i = 0; i < in_.value_width; i++) {
                    outputs_[i * vectors_ + v] *= fading;
                }
                totals_[v] *= fading;
                highest_[v] = top;
            }
            Floats total = {};
            for (int key = 0; key < tile.count; key++) {
                Floats& weight = weights_[key * vectors_ + v];
                weight = exp_of(weight - top);
                total += weight;
            }
            totals_[v] += total;
        }
        add_product({tile.values, 1, in_.value_width, in_.value_width, tile.count}, weights_,
                    outputs_);
    }

    void finish() {
        for (int n = 0; n < count_; n++) {
            float* state = state_ + ptrdiff_t(n) * (OUTPUT + in_.value_width);
            state[HIGHEST] = highest_[n / LANES][n % LANES];
            state[TOTAL] = totals_[n / LANES][n % LANES];
            for (int i = 0; i < in_.value_width; i++) {
                state[OUTPUT + i] = outputs_[i * vectors_ + n / LANES][n % LANES];
            }
        }
    }

  private:
    struct Matrix {
        const float* data;
        ptrdiff_t row_stride, column_stride;
        int rows, columns;
    };

    void cap_and_mask(const Tile& tile) {
        for (int i = 0; in_.cap != 0 && i < tile.count * vectors_; i++) {
            weights_[i] = tanh_of(weights_[i] / in_.cap) * in_.cap;
        }
        for (int key = 0; key < tile.count; key++) {
            for (int token = 0; tile.is_partly_masked[key] && token < span_.count; token++) {
                const uint16_t bias =
                    in_.mask_of(span_.slice, span_.first + token)[tile.columns[key]];
                for (int n = token * in_.group; n < (token + 1) * in_.group; n++) {
                    weights_[key * vectors_ + n / LANES][n % LANES] += from_half(bias);
                }
            }
        }
    }

    // sums += left * right, in pieces whose sums fill the registers.
    void add_product(const Matrix& left, const Floats* right, Floats* sums) const {
        int v = 0;
        for (; v + 3 <= vectors_ && v + 4 != vectors_; v += 3) {
            add_piece<REGISTERS / 4, 3>(left, right + v, sums + v);
        }
        for (; v + 2 <= vectors_; v += 2) {
            add_piece<REGISTERS / 4, 2>(left, right + v, sums + v);
        }
        if (v < vectors_) {
            add_piece<8, 1>(left, right + v, sums + v);
        }
    }

    template <int ROWS, int VECTORS>
    void add_piece(const Matrix& left, const Floats* right, Floats* out) const {
        const ptrdiff_t stride = vectors_;
        for (int row = 0; row < left.rows; row += ROWS) {
            Floats sums[ROWS * VECTORS];
#pragma GCC unroll 24
            for (int i = 0; i < ROWS * VECTORS; i++) {
                sums[i] = out[(row + i / VECTORS) * stride + i % VECTORS];
            }
            const float* column = left.data + row * left.row_stride;
            for (int k = 0; k < left.columns; k++, column += left.column_stride) {
#pragma GCC unroll 24
                for (int i = 0; i < ROWS * VECTORS; i++) {
                    const Floats factor = broadcast(column[i / VECTORS * left.row_stride]);
                    sums[i] = multiply_add(factor, right[k * stride + i % VECTORS], sums[i]);
                }
            }
#pragma GCC unroll 24
            for (int i = 0; i < ROWS * VECTORS; i++) {
                out[(row + i / VECTORS) * stride + i % VECTORS] = sums[i];
            }
        }
    }

    static constexpr int MAX_VECTORS = MAX_QUERIES / LANES;
    const Operands& in_;
    const Span span_;
    const int count_, vectors_;
    float* const state_;
    struct Buffers {
        using Rows = Floats[MAX_WIDTH * MAX_QUERIES_OF_ALL_HEADS / LANES];
        Rows queries, outputs;
        Floats weights[TILE * MAX_VECTORS];
    };
    Floats* const queries_;
    Floats* const outputs_;
    Floats* const weights_ = of_this_thread<Buffers>().weights;
    Floats highest_[MAX_VECTORS], totals_[MAX_VECTORS];
};

// Bit i of each is for column `first + i`.
struct Visibility {
    uint32_t seen_by_any = 0, biased_for_any = 0;
};

inline Visibility visibility_of(const Operands& in, const Span& span, int first) {
    Visibility found;
    for (int token = span.first; token < span.first + span.count; token++) {
        const uint16_t* mask = in.mask_of(span.slice, token) + first;
        uint16_t last_tile[TILE];
        if (first + TILE > in.columns) {
            std::fill_n(last_tile, TILE, MASKED);
            mask = static_cast<uint16_t*>(
                std::memcpy(last_tile, mask, sizeof *mask * (in.columns - first)));
        }
        const auto differing_from = [mask](uint16_t value) {
            const __m256i wanted = _mm256_set1_epi16(int16_t(value));
            const __m256i bytes =
                _mm256_packs_epi16(_mm256_cmpeq_epi16(load_octet(mask), wanted),
                                   _mm256_cmpeq_epi16(load_octet(mask + 16), wanted));
            return ~uint32_t(_mm256_movemask_epi8(_mm256_permute4x64_epi64(bytes, 0xD8)));
        };
        found.seen_by_any |= differing_from(MASKED);
        found.biased_for_any |= differing_from(0);
    }
    return found;
}

// Fills `to` with one head of the tile's rows. Meanwhile it asks for as much of the rows `ahead`,
// in the order in which they lie.
inline void read_tile(const ggml_tensor* cache, const Tile& tile, int slice, const Heads& heads,
                      int place, int ahead, float* to) {
    const int width = int(cache->ne[0]), padded = (tile.count + LANES - 1) / LANES * LANES;
    const char* first = row_of<char>(cache, 0, heads.first, cache->ne[3] == 1 ? 0 : slice);
    int coming_key = place * tile.count / heads.count;
    int coming_head = place * tile.count % heads.count;
    for (int key = 0; key < tile.count; key++) {
        const ptrdiff_t coming_row = tile.rows[coming_key] + ahead;
        prefetch(first + coming_row * cache->nb[1] + coming_head * cache->nb[2], 2 * width);
        if (++coming_head == heads.count) {
            coming_head = 0;
            coming_key++;
        }
        const char* row = first + tile.rows[key] * cache->nb[1] + place * cache->nb[2];
        unpack(cache->type, row, width, to + key * width);
    }
    std::fill(to + tile.count * width, to + padded * width, 0.0F);
}

// The states of one job: those of a span's queries, for one head after another.
struct States {
    float* first;
    ptrdiff_t per_head;

    float* of(int place) const { return first + place * per_head; }
};

// Takes every `parts`-th run of columns. A key that no token sees is never read: it may be rubbish.
template <typename Queries>
void attend(const Operands& in, const Span& span, const Heads& heads, int part, int parts,
            const States& states) {
    std::vector<Queries> by_head;
    by_head.reserve(heads.count);
    for (int place = 0; place < heads.count; place++) {
        by_head.emplace_back(in, span, heads.first + place, place, states.of(place));
    }
    Tile& tile = of_this_thread<Tile>();
    tile.count = 0;
    const auto add_tile = [&] {
        for (int place = 0; place < heads.count; place++) {
            read_tile(in.keys, tile, span.slice, heads, place, parts * TILE, tile.keys);
            read_tile(in.values, tile, span.slice, heads, place, parts * TILE, tile.values);
            by_head[place].add(tile);
        }
        tile.count = 0;
    };
    const int32_t* rows =
        in.cache_rows != nullptr ? row_of<int32_t>(in.cache_rows, span.slice) : nullptr;
    for (int first = part * TILE; first < in.columns; first += parts * TILE) {
        const Visibility visible = visibility_of(in, span, first);
        for (uint32_t left = visible.seen_by_any; left != 0; left &= left - 1) {
            const int offset = __builtin_ctz(left);
            const int row = rows != nullptr ? rows[first + offset] : first + offset;
            if (row < 0) {
                continue;
            }
            tile.rows[tile.count] = row;
            tile.columns[tile.count] = first + offset;
            tile.is_partly_masked[tile.count] = (visible.biased_for_any >> offset & 1) != 0;
            if (++tile.count == TILE) {
                add_tile();
            }
        }
    }
    if (tile.count > 0) {
        add_tile();
    }
    for (Queries& queries : by_head) {
        queries.finish();
    }
}

inline void attend_span(const Operands& in, const Span& span, const Heads& heads, int part,
                        int parts, const States& states) {
    const auto run = [&](const Span& tokens, const States& to) {
        const bool are_few = tokens.count * in.group <= FEW_QUERIES;
        (are_few ? attend<FewQueries> : attend<ManyQueries>)(in, tokens, heads, part, parts, to);
    };
    run(span, states);
    // A weight of 0 does not hide an infinite value, which may be another request's.
    const ptrdiff_t per_token = in.group * (OUTPUT + in.value_width);
    int overflows = 0;
    for (int place = 0; place < heads.count; place++) {
        for (ptrdiff_t i = 0; i < span.count * per_token; i++) {
            overflows += int(!std::isfinite(states.of(place)[i]));
        }
    }
    for (int token = 0; overflows > 0 && token < span.count; token++) {
        run({span.slice, span.first + token, 1},
            {states.first + token * per_token, states.per_head});
    }
}

// Joins the states of the parts of the keys, which lie `stride` floats apart.
inline void write_results(const Operands& in, const Span& span, int head, const float* states,
                          int parts, ptrdiff_t stride, ggml_tensor* result) {
    for (int n = 0; n < span.count * in.group; n++) {
        const float* first = states + ptrdiff_t(n) * (OUTPUT + in.value_width);
        const int query_head = head * in.group + n % in.group;
        const float sink = in.sinks != nullptr ? row_of<float>(in.sinks, 0)[query_head] : -INFINITY;
        float highest = sink;
        for (int part = 0; part < parts; part++) {
            highest = std::max(highest, first[part * stride + HIGHEST]);
        }
        float total = std::exp(sink - highest);
        for (int part = 0; part < parts; part++) {
            total +=
                first[part * stride + TOTAL] * std::exp(first[part * stride + HIGHEST] - highest);
        }
        auto* out = row_of<float>(result, query_head, span.first + n / in.group, span.slice);
        std::fill_n(out, in.value_width, 0.0F);
        for (int part = 0; part < parts && total != 0; part++) {
            const float* state = first + part * stride;
            const Floats share = broadcast(std::exp(state[HIGHEST] - highest) / total);
            for (int i = 0; i < in.value_width; i += LANES) {
                store(out + i, multiply_add(load(state + OUTPUT + i), share, load(out + i)));
            }
        }
    }
}

// A token joins the one before if it sees that one's last key, as in one sequence. Tokens of two
// sequences would be right together too, but each would pay for the other's keys.
inline std::vector<Span> spans_of(const Operands& in) {
    std::vector<Span> spans;
    for (int slice = 0; slice < in.queries->ne[3]; slice++) {
        int last_key = -1;
        for (int token = 0; token < in.queries->ne[1]; token++) {
            const uint16_t* mask = in.mask_of(slice, token);
            const bool follows = last_key >= 0 && mask[last_key] != MASKED;
            if (follows && (spans.back().count + 1) * in.group <= MAX_QUERIES) {
                spans.back().count++;
            } else {
                spans.push_back({slice, token, 1});
            }
            last_key = -1;
            for (int first = (in.columns - 1) / TILE * TILE; first >= 0 && last_key < 0;
                 first -= TILE) {
                const uint32_t seen = visibility_of(in, {slice, token, 1}, first).seen_by_any;
                last_key = seen != 0 ? first + TILE - 1 - __builtin_clz(seen) : -1;
            }
        }
    }
    return spans;
}

// With fewer pieces of work than this for each thread, the threads also divide the keys.
constexpr int PIECES_PER_THREAD = 4;

inline bool takes(const ggml_tensor* op) {
    const Operands in(op);
    const auto is_readable = [&](const ggml_tensor* cache) {
        const bool has_its_type = cache->type == GGML_TYPE_F16 || cache->type == GGML_TYPE_Q8_0;
        const bool has_its_slices = cache->ne[3] == 1 || cache->ne[3] == in.queries->ne[3];
        return has_its_type && has_its_slices && cache->ne[2] == in.keys->ne[2] &&
               cache->ne[0] % LANES == 0 && cache->ne[0] <= MAX_WIDTH;
    };
    const bool has_one_mask =
        in.mask != nullptr && in.mask->type == GGML_TYPE_F16 && in.mask->ne[2] == 1;
    return has_one_mask && in.alibi == 0 && in.group <= MAX_QUERIES &&
           in.queries->type == GGML_TYPE_F32 && is_readable(in.keys) && is_readable(in.values);
}

inline int most_queries(const Operands& in) {
    return int(std::min<int64_t>(MAX_QUERIES, in.queries->ne[1] * in.group));
}

inline int heads_together(const Operands& in) {
    int count = MAX_QUERIES_OF_ALL_HEADS / ((most_queries(in) + LANES - 1) / LANES * LANES);
    while (in.keys->ne[2] % count != 0) {
        count--;
    }
    return count;
}

inline size_t shared_size(int threads, const ggml_tensor* op) {
    const size_t per_job = MAX_QUERIES_OF_ALL_HEADS * (OUTPUT + Operands(op).value_width);
    return size_t(2 * PIECES_PER_THREAD) * threads * per_job * sizeof(float);
}

inline void compute(const Thread& thread, ggml_tensor* op) {
    const Operands in(op);
    const std::vector<Span> spans = spans_of(in);
    const int together = heads_together(in), per_span = int(in.keys->ne[2]) / together;
    const int pieces = int(spans.size()) * per_span;
    const int wanted = PIECES_PER_THREAD * thread.count;
    const int to_be_even = thread.count / std::gcd(pieces, thread.count);
    const int worth_a_thread = 1 + in.columns / (TILE * std::max(1, 4 / together));
    const int parts = std::min({to_be_even, (wanted + pieces - 1) / pieces, worth_a_thread});
    const ptrdiff_t per_head = most_queries(in) * (OUTPUT + in.value_width);
    const ptrdiff_t per_job = per_head * together;
    auto* shared = static_cast<float*>(thread.shared);
    const auto write_head = [&](int piece, int place, const float* states) {
        write_results(in, spans[piece / per_span], piece % per_span * together + place,
                      states + place * per_head, parts, per_job, op);
    };
    for (int job = thread.index; job < pieces * parts; job += thread.count) {
        const int piece = job / parts;
        float* states = shared + per_job * (parts == 1 ? thread.index : job);
        attend_span(in, spans[piece / per_span], {piece % per_span * together, together},
                    job % parts, parts, {states, per_head});
        for (int place = 0; parts == 1 && place < together; place++) {
            write_head(piece, place, states);
        }
    }
    if (parts > 1) {
        ggml_barrier(thread.pool);
        for (int n = thread.index; n < pieces * together; n += thread.count) {
            write_head(n / together, n % together, shared + per_job * (n / together) * parts);
        }
    }
}

} // namespace attention
