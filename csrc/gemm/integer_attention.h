// Attention over packed segments. A tile of queries attends to all its keys while its scores are in cache.
#pragma once

#include "integer_rows.h"
#include "../parallel.h"

#include <tuple>

namespace vabs::integer {
namespace {

// A rounded copy of one key/value head of one segment, and room for a tile of queries.
template <class Rounder>
class Worker {
 public:
  Worker(const Attention& job, int segment)
      : job_(job),
        segment_(segment),
        start_(job.key_starts[segment]),
        count_(job.key_starts[segment + 1] - start_),
        dim_(round_up(job.dim, kRun)),
        key_runs_(ceil_div(job.dim * Rounder::kBits, kRun * 16)),
        room_(round_up(count_, kRun)),
        rounder_(job.dim),
        keys_(room_ * key_runs_ * kRun),
        values_(room_ * dim_),
        queries_(kRows * dim_),
        weights_(kRows * room_),
        gathered_(room_ * dim_),
        key_steps_(room_),
        key_offsets_(room_),
        value_steps_(dim_),
        scores_(kRows * (room_ + 16)) {}

  // Splits the segment's queries that read this key/value head into `parts`, and runs one of them.
  VABS_TARGET void run(int head, int part, int parts) {
    const int group = job_.q.count / job_.k.count;
    const int64_t top = job_.query_starts[segment_], queries = job_.query_starts[segment_ + 1] - top;
    if (part * kRows >= queries * group) return;
    store_keys(head);
    store_values();
    for (int64_t at = part * kRows; at < queries * group; at += parts * kRows) {
      const int rows = std::min<int64_t>(kRows, queries * group - at);
      Row tile[kRows];
      for (int r = 0; r < rows; ++r) {
        const int64_t token = (at + r) / group, offset = (head * group + (at + r) % group) * job_.dim;
        const float* query = job_.q.data + (top + token) * job_.q.stride + offset;
        tile[r].step = rounder_.store_row(query, queries_.data, r);
        tile[r].seen = job_.causal ? count_ - queries + token + 1 : count_;
        tile[r].out = job_.out + (top + token) * job_.q.count * job_.dim + offset;
      }
      run_tile(tile, rows);
    }
  }

 private:
  struct Row {
    float step;
    int64_t seen;
    float* out;
  };

  const float* source(const Heads& heads, int64_t key, int head) const {
    const int64_t row = job_.key_rows ? job_.key_rows[start_ + key] : start_ + key;
    return heads.data + row * heads.stride + head * job_.dim;
  }

  // Quantises the keys. It also gathers the values, since quantising those takes two passes.
  VABS_TARGET void store_keys(int head) {
    for (int64_t key = 0; key < count_; ++key) {
      // Heads are far apart in memory, so the hardware prefetcher would miss the next one.
      for (int at = 0; key + 8 < count_ && at < job_.dim; at += 16) {
        __builtin_prefetch(source(job_.k, key + 8, head) + at);
        __builtin_prefetch(source(job_.v, key + 8, head) + at);
      }
      for (int at = 0; at < dim_; at += 16)
        store(gathered_.data + key * dim_ + at, load(first(job_.dim - at), source(job_.v, key, head) + at));
      int16_t* panel = keys_.data + (key - key % kColumns) * key_runs_ * kRun;
      std::tie(key_steps_.data[key], key_offsets_.data[key]) =
          rounder_.store_column(source(job_.k, key, head), panel, key % kColumns);
    }
    std::fill(key_steps_.data + count_, key_steps_.data + room_, 0.0f);
    std::fill(key_offsets_.data + count_, key_offsets_.data + room_, 0.0f);
    std::fill(gathered_.data + count_ * dim_, gathered_.data + room_ * dim_, 0.0f);
  }

  VABS_INLINE Floats load_value(int64_t key, int at) const { return load(gathered_.data + key * dim_ + at); }

  // Values are summed over keys, so here a column is one channel of every key.
  VABS_TARGET void store_values() {
    for (int at = 0; at < dim_; at += 16) {
      Floats squares = splat(0.0f), peak = squares;
      for (int64_t key = 0; key < count_; ++key) {
        const Floats v = load_value(key, at);
        squares = fma(v, v, squares);
        peak = max(peak, abs(v));
      }
      for (int lane = 0; lane < 16; ++lane)
        value_steps_.data[at + lane] = step_for(squares[lane], peak[lane], count_);
      const Floats scale = splat(1.0f) / load(value_steps_.data + at);
      int16_t* out = values_.data + (at - at % kColumns) * room_ + 2 * (at % kColumns);
      for (int64_t key = 0; key < room_; key += 2)
        store_pairs(out + key * kColumns, load_value(key, at) * scale, load_value(key + 1, at) * scale);
    }
  }

  // Turns one row of scores into rounded weights over `runs` runs; returns their step.
  VABS_INLINE float softmax(const Row& row, int r, int64_t runs) {
    float* scores = scores_.data + r * (room_ + 16);
    const int64_t length = runs * kRun;
    std::fill(scores + row.seen, scores + length, -INFINITY);
    Floats low = splat(-INFINITY), high = low;
    for (int64_t at = 0; at < length; at += kRun) {
      low = max(low, load(scores + at));
      high = max(high, load(scores + at + 16));
    }
    const float scale = row.step * 1.4426950409f / std::sqrt(float(job_.dim));
    const Floats factor = splat(scale), floor = splat(-60.0f);  // Denormals are slow.
    const Floats peak = splat(greatest(max(low, high)));
    Floats sum[2] = {}, squares[2] = {};
    for (int64_t at = 0; at < length; at += kRun)
      for (int half = 0; half < 2; ++half) {
        float* score = scores + at + 16 * half;
        const Floats weight = exp2<true>(max(floor, (load(score) - peak) * factor));
        store(score, weight);
        sum[half] += weight;
        squares[half] = fma(weight, weight, squares[half]);
      }
    const float step = step_for(total(squares[0] + squares[1]), 1.0f, length);
    round_row(scores, length, step, weights_.data + r * kRun, kRows * kRun);
    return step / total(sum[0] + sum[1]);
  }

  VABS_TARGET void run_tile(const Row* tile, int rows) {
    const int64_t runs = ceil_div(tile[rows - 1].seen, kRun);
    Floats sums[kRows][2];
    for (int64_t key = 0; key < runs * kRun; key += kColumns) {
      multiply<Rounder::kBits>(queries_.data, rows, keys_.data + key * key_runs_ * kRun, key_runs_, sums);
      for (int half = 0; half < 2; ++half) {
        const Floats steps = load(key_steps_.data + key + 16 * half);
        const Floats offsets = load(key_offsets_.data + key + 16 * half) * steps;
        float* scores = scores_.data + key + 16 * half;
        for (int r = 0; r < rows; ++r, scores += room_ + 16) store(scores, fma(sums[r][half], steps, offsets));
      }
    }
    float steps[kRows];
    for (int r = 0; r < rows; ++r) steps[r] = softmax(tile[r], r, runs);
    for (int column = 0; column < job_.dim; column += kColumns) {
      multiply(weights_.data, rows, values_.data + column * room_, runs, sums);
      for (int half = 0, at = column; half < 2; ++half, at += 16) {
        const Floats value_steps = load(value_steps_.data + at);
        for (int r = 0; r < rows; ++r)
          store(tile[r].out + at, first(job_.dim - at), sums[r][half] * value_steps * steps[r]);
      }
    }
  }

  const Attention& job_;
  const int64_t segment_, start_, count_, dim_, key_runs_, room_;
  Rounder rounder_;
  Scratch<int16_t> keys_, values_, queries_, weights_;
  Scratch<float> gathered_, key_steps_, key_offsets_, value_steps_, scores_;
};

template <class Rounder>
void attend_with(const Attention& job, int threads) {
  const int64_t heads = int64_t(job.segments) * job.k.count;
  if (heads == 0) return;
  // Splitting a head repeats its packing, so do it only to keep every thread busy.
  const int parts = ceil_div(2 * threads, heads);
  parallel_for(heads * parts, threads, [&](int64_t item) {
    Worker<Rounder>(job, item / parts / job.k.count).run(item / parts % job.k.count, item % parts, parts);
  });
}

void attend(const Attention& job, int threads) {
#ifdef VABS_INT8_SCORES
  if (job.score_bits == 8) return attend_with<Int8Rounder>(job, threads);
#endif
  attend_with<Int16Rounder>(job, threads);
}

}  // namespace
}  // namespace vabs::integer
