// Sums gradient pairs by bin. The sums are integers, so the order of the atomics cannot show in them.
#include "built_rows.cuh"
#include "shared_histogram.cuh"

constexpr int kMostThreads = 1024;
constexpr int kRowsInFlight = 2;
// Starting and flushing a node takes a block as long as adding this many bins.
constexpr int kBinsPerNode = 1536 * 32;
// Blocks add rows side by side but queue in the L2 cache to write their sums out, each for as long as it
// takes to add this many rows. On few rows, the total is least with a number of blocks between.
constexpr float kRowsPerFlush = 25;
// A node of more rows is likely to carry.
constexpr int kMostRowsThatReplace = 8192;

// A block's part of one node's rows.
struct Part {
  int slot, begin, end;  // Places in the list.
  bool is_first, is_all;

  __device__ bool may_replace() const { return is_all && end - begin <= kMostRowsThatReplace; }
};

// The blocks of a tile take equal shares of the work, which is each node's own cost and then its rows.
template <class Visit>
__device__ void each_own_part(const BuiltRows& built, int width, Visit visit) {
  const i64 per_node = kBinsPerNode / width, total = built.end - built.begin + per_node * built.slots;
  const i64 share = max((total + gridDim.x - 1) / gridDim.x, (i64)sqrtf(kRowsPerFlush * total * gridDim.y));
  const i64 begin = blockIdx.x * share, end = begin + share;
  if (begin >= total) return;
  const auto work_at = [&](int item, int slot) { return item - built.begin + per_node * (slot + 1); };
  const int first = built.first_slot([&](int slot) { return work_at(built.spans[slot].end, slot) > begin; });
  for (int slot = first; slot < built.slots; ++slot) {
    const int rows = built.spans[slot].end - built.first_item(slot), start = built.spans[slot].start;
    const i64 first_row = work_at(built.first_item(slot), slot);
    if (first_row > end) return;
    const int from = max(begin - first_row, 0ll), to = min(end - first_row, (i64)rows);
    visit(Part{slot, start + from, start + to, first_row > begin, first_row > begin && to == rows});
  }
}

// Without a list, places are the page's own rows. Returns whether this thread may have carried.
__device__ bool add_rows(const SharedHistogram& shared, const Target& target, Tiles tiles,
                         const float2* gradients, float2 scale, const int* listed, Part part) {
  const int runs_log2 = target.width > 4 * Run::kWords, rows_per_step = blockDim.x >> runs_log2;
  const u8* bins = &tiles.at(0, target.lane_of(0)) + (threadIdx.x & runs_log2) * sizeof(Run);
  const auto row_at = [&](u32 place) -> u32 {
    place = min(place, part.end - 1);
    return listed ? __ldg(listed + place) : place;
  };
  u32 place = part.begin + (threadIdx.x >> runs_log2), rows[kRowsInFlight];
  if (place >= part.end) return false;
#pragma unroll
  for (int i = 0; i < kRowsInFlight; ++i) rows[i] = row_at(place + i * rows_per_step);
  bool has_carried = false;
  for (; place < part.end; place += kRowsInFlight * rows_per_step) {
    Run runs[kRowsInFlight];
    float2 pairs[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      runs[i] = Run::load(bins + (u64)rows[i] * (u32)target.width, shared.run_words);
      pairs[i] = __ldg(gradients + rows[i]);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) rows[i] = row_at(place + (kRowsInFlight + i) * rows_per_step);
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (place + i * rows_per_step < part.end) has_carried |= shared.add(runs[i], Addend(pairs[i], scale), target);
    }
  }
  return has_carried;
}

// blockIdx.y is the tile. With `replaces`, only clear_shared_nodes need come before: a small node that one
// block has whole is written once, and not cleared and then added to.
extern "C" __global__ void __launch_bounds__(kMostThreads, 1)
    build_histograms(Tiles tiles, const float2* gradients, Routes routes, Tree tree, Level level, Lanes lanes,
                     Features features, Search search, i64 replaces) {
  extern __shared__ __align__(16) int cells[];
  const int width = 1 << tiles.width_log2;
  const SharedHistogram shared(cells, width);
  const float2 scale{(float)(1 / search.units[0]), (float)(1 / search.units[1])};
  const BuiltRows built(routes, tree, level);
  each_own_part(built, width, [&](Part part) {
    const Target target{level.histogram(search.histograms, part.slot), lanes, level, width};
    bool is_replacing = replaces && part.may_replace();
    if (part.begin == part.end && !is_replacing) return;
    for (;; is_replacing = false) {
      shared.clear();
      __syncthreads();
      const bool has_carried = add_rows(shared, target, tiles, gradients, scale, built.listed, part);
      if (!__syncthreads_or(has_carried && is_replacing)) break;
      target.clear(features);  // Those carries are lost, so it starts again.
    }
    shared.flush(target, features, is_replacing);
    __syncthreads();
  });
}

// On the same grid: clears the nodes that build_histograms will add to.
extern "C" __global__ void __launch_bounds__(kMostThreads)
    clear_shared_nodes(Tiles tiles, Routes routes, Tree tree, Level level, Lanes lanes, Features features,
                       Search search) {
  const int width = 1 << tiles.width_log2;
  each_own_part(BuiltRows(routes, tree, level), width, [&](Part part) {
    if (part.is_first && !part.may_replace())
      Target{level.histogram(search.histograms, part.slot), lanes, level, width}.clear(features);
  });
}
