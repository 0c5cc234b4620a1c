#include "resize_plan.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "../parallel.h"

namespace vabs {
namespace {

constexpr int kOutputsPerTask = 64;

// Joins strips that have the same extent along the pass and overlap across it.
std::vector<Strip> merged(std::vector<Strip> singles) {
  const auto key = [](const Strip& s) { return std::tie(s.along.begin, s.along.end, s.across.begin); };
  std::sort(singles.begin(), singles.end(), [&](const Strip& a, const Strip& b) { return key(a) < key(b); });
  std::vector<Strip> strips;
  for (Strip& next : singles) {
    Strip* last = strips.empty() ? nullptr : &strips.back();
    if (last && last->along.begin == next.along.begin && last->along.end == next.along.end &&
        next.across.begin <= last->across.end) {
      last->across.end = std::max(last->across.end, next.across.end);
      last->views.push_back(next.views.front());
    } else {
      strips.push_back(std::move(next));
    }
  }
  return strips;
}

// Computes the weights of each of `outputs` once, and lays them out for every offset in use.
void fill(const Axis& axis, Span outputs, Plan::Pack pack, std::array<Taps, 4>& by_offset) {
  std::vector<double> scratch(axis.max_taps());
  std::vector<int32_t> weights(axis.max_taps());
  for (int i = outputs.begin; i < outputs.end; ++i) {
    const Span window = axis.window(i);
    axis.weigh(i, scratch.data(), [&](int pixel, int32_t weight) { weights[pixel - window.begin] = weight; });
    for (int offset = 0; offset < 4; ++offset) {
      Taps& taps = by_offset[offset];
      if (taps.windows.empty()) continue;
      taps.windows[i] = quads_of({window.begin + offset, window.end + offset});
      QuadWeights* quads = &taps.weights[i * taps.stride];
      const int lead = (window.begin + offset) % 4;
      std::memcpy(reinterpret_cast<char*>(quads) + 4 * lead, weights.data(), 4 * size_t(window.size()));
      std::transform(quads, quads + taps.windows[i].size(), quads, pack);
    }
  }
}

}  // namespace

Plan::Plan(const Resize& job, Pack pack, int threads) : job(job) {
  find_strips();
  compute_weights(pack, threads);
  order_rows();
}

void Plan::find_strips() {
  for (int64_t view = 0; view < job.count; ++view) {
    const Box box = job.box(view);
    if (job.vertical_first(box)) {
      vertical_first.push_back({box.y, box.x, {view}});
    } else {
      horizontal_first.push_back({box.x, box.y, {view}});
    }
  }
  horizontal_first = merged(std::move(horizontal_first));
  vertical_first = merged(std::move(vertical_first));
}

void Plan::compute_weights(Pack pack, int threads) {
  struct Task {
    Axis axis;
    Span outputs;
    std::array<Taps, 4>* by_offset;
  };
  std::vector<Task> tasks;
  const auto need = [&](Span span, int out) {
    const Axis axis(span.size(), out, job.filter);
    const auto [entry, is_new] = taps_.try_emplace({span.size(), out});
    for (int i = 0; is_new && i < out; i += kOutputsPerTask) {
      tasks.push_back({axis, {i, std::min(i + kOutputsPerTask, out)}, &entry->second});
    }
    Taps& taps = entry->second[span.begin % 4];
    taps.stride = axis.max_quads();
    taps.windows.resize(out);
    taps.weights.resize(out * taps.stride);
  };
  for (int64_t view = 0; view < job.count; ++view) {
    need(job.box(view).x, job.views.width);
    need(job.box(view).y, job.views.height);
  }
  parallel_for(tasks.size(), threads,
               [&](int64_t i) { fill(tasks[i].axis, tasks[i].outputs, pack, *tasks[i].by_offset); });
}

void Plan::order_rows() {
  for (int strip = 0; strip < int(horizontal_first.size()); ++strip) {
    for (const int64_t view : horizontal_first[strip].views) {
      const Span span = job.box(view).y;
      const int top = span.begin / 4;
      int y = 0;
      for (const Span window : across_rows(span).windows) {
        rows.push_back({{top + window.begin, top + window.end}, view, y++, strip});
      }
    }
  }
  std::stable_sort(rows.begin(), rows.end(),
                   [](const Row& a, const Row& b) { return a.quads.end < b.quads.end; });
}

}  // namespace vabs
