// Sums gradient pairs by bin. The sums are integers, so the order of the atomics cannot show in them.
#pragma once
#include "built_rows.cuh"
#include "shared_histogram.cuh"

constexpr int kThreads = 1024;
// Starting and flushing a node takes a block as long as adding this many bins.
constexpr int kBinsPerNode = 1536 * 32;
// Blocks add rows side by side but queue in the L2 cache to write their sums out, each for as long as it
// takes to add this many rows. On few rows, the total is least with a number of blocks between.
constexpr float kRowsPerFlush = 15;
// A node of more rows is likely to carry.
constexpr int kMaxRowsToReplace = 8192;
// Merged columns have so many times as many sums to flush.
constexpr int kMergedFlushCost = 3;
// Smaller shares come from rows that fit the cache anyway.
constexpr u32 kMinShareToTakeTurns = 8192, kMaxShareToTakeTurns = 1 << 30;
// The nodes' fixed costs add up to less than twice this, so that the total with the rows fits 32 bits.
constexpr u32 kMaxNodeWork = 1 << 29;

__device__ inline u32 log2_of(u32 value) { return 31 - __clz(value); }

// Places in the list, of which a block takes one turn in every `turns`. A turn is a warp's worth of rows.
struct Stretch {
  u32 begin, end, turn, turns;
};

// A block's part of one node's rows.
struct Part {
  int slot;
  u32 start, rows;  // The node's, in the list.
  u32 from, to;     // The block's, were the node's rows handed out in one piece for each block.
  u32 share, idle;  // The work of a block, and how much of this one's comes before these rows.
  bool is_first;

  __device__ bool may_replace() const { return is_first && to == rows && rows <= kMaxRowsToReplace; }

  // Memory is fetched 64 bytes at a time, which brings in other nodes' rows too. So that those are still in
  // the cache when their blocks want them, each node's blocks go through its rows together, in list order.
  // Its first block joins late and its last leaves early, which makes up to three stretches.
  template <class Visit>
  __device__ void for_each_stretch(Visit visit) const {
    const bool takes_turns = share >= kMinShareToTakeTurns;
#pragma unroll 1
    for (u32 time = 0, begin = start; time < share;) {
      Stretch stretch{start + from, start + to, 0, 1};
      u32 until = share;
      if (takes_turns) {
        const u32 earlier = (from + share - 1) / share, joins = idle + earlier * share - from;
        const u32 last = (joins + rows - 1) / share, leaves = joins + rows - last * share;
        const bool has_first = time >= joins, has_last = time < leaves;
        until = min(has_first ? share : joins, has_last ? leaves : share);
        const u32 turns = last - 1 + has_first + has_last, end = begin + turns * (until - time);
        const bool is_present = (earlier > 0 || has_first) && (earlier < last || has_last);
        stretch = {begin, is_present ? end : begin, earlier - !has_first, turns};
        begin = end;
      }
      if (stretch.begin < stretch.end) visit(stretch);
      time = until;
    }
  }
};

// The blocks of some columns take equal shares of the work, which is each node's own cost and then its rows.
template <class Visit>
__device__ void for_each_part(const BuiltRows& built, int width, ColumnPacking packing, Visit visit) {
  // This is in 32 bits because every thread repeats it, which on few rows is much of the kernel's time.
  const u32 flush_cost = packing.is_merged ? kMergedFlushCost : 1;
  const u32 per_node =
      min(kBinsPerNode * flush_cost >> log2_of(width), kMaxNodeWork >> log2_of(built.slots | 1));
  const u32 total = built.end - built.begin + per_node * built.slots;
  const float squared_best = kRowsPerFlush * flush_cost * total * (gridDim.y * gridDim.z);
  // x * rsqrtf(x) is a cheap square root. At 0 it is NaN, which converts to 0.
  const u32 share = max(total / gridDim.x + 1, (u32)(squared_best * rsqrtf(squared_best)));
  if ((u64)blockIdx.x * share >= total) return;
  const u32 begin = blockIdx.x * share, end = begin + min(share, total - begin);
  const auto work_at = [&](int item, int slot) -> u32 { return item - built.begin + per_node * (slot + 1); };
  const int first = built.first_slot([&](int slot) { return work_at(built.spans[slot].end, slot) > begin; });
#pragma unroll 1
  for (int slot = first; slot < built.slots; ++slot) {
    const u32 rows = built.spans[slot].end - built.first_item(slot), start = built.spans[slot].start;
    const u32 first_row = work_at(built.first_item(slot), slot);
    if (first_row > end) return;
    const u32 first_work = max(begin, first_row);
    const u32 from = first_work - first_row, to = min(end - first_row, rows);
    // A share too large to compute with counts as too small to take turns.
    const u32 turn_share = share < kMaxShareToTakeTurns ? share : 1;
    visit(Part{slot, start, rows, from, to, turn_share, first_work - begin, first_row > begin});
  }
}

// Without a list, places are the page's own rows. `gradients` are by row unless `has_listed_gradients`.
// Sets `has_carried` if this thread may have carried.
template <class Shared>
__device__ void add_rows(const Shared& shared, const Target& target, FeatureGroups groups,
                         const float2* gradients, float2 scale, const int* listed, bool has_listed_gradients,
                         Stretch stretch, int& has_carried) {
  using Run = typename Shared::RunOfBins;
  const u32 runs_log2 = log2_of(target.width / sizeof(Run)), step = (blockDim.x >> runs_log2) * stretch.turns;
  const u32 row_bytes = groups.width, first_column = target.stored_column(threadIdx.x * sizeof(Run));
  const u8* bins = &groups.at(0, first_column);
  asm("" : "+l"(bins), "+l"(gradients));  // Or the compiler works these out again for each row.
  const u32 turn = threadIdx.x / kWarp * stretch.turns + stretch.turn, last = stretch.end - 1;
  u32 index = stretch.begin + ((turn * kWarp + threadIdx.x % kWarp) >> runs_log2);
  if (index > last || !groups.has(first_column)) return;
  const auto row_at = [&](u32 index) -> u32 {
    return listed ? __ldg(listed + min(index, last)) : min(index, last);
  };
  const auto run_of = [&](u32 row) { return Run::load(bins + (u64)row * row_bytes); };
  const auto pair_of = [&](u32 row, u32 index) {
    return __ldg(gradients + (has_listed_gradients ? min(index, last) : row));
  };

  // While a row is added, the next one's bins are on their way, and the number of the one after.
  u32 row = row_at(index), next_row = row_at(index + step);
  Run next_run = run_of(row);
  float2 next_pair = pair_of(row, index);
  for (; index <= last; index += step) {
    const Run run = next_run;
    const Addend addend(digit_of(next_pair, scale, target.shift));
    next_run = run_of(next_row);
    next_pair = pair_of(next_row, index + step);
    next_row = row_at(index + 2 * step);
    shared.add(run, addend, target, has_carried);
  }
}

// A block sums `width` bytes of each row, and blockIdx.y says which.
// With `replaces`, only clear_shared_nodes need come before: a small node that one block has whole is written
// once, and not cleared and then added to. That is not for several digits.
template <class Shared>
__device__ void build(FeatureGroups groups, ColumnPacking packing, const float2* gradients,
                      RowPartitioner partitioner, Tree tree, Level level, BinColumnTables bin_columns,
                      AllowedFeatures features, SplitBuffers buffers, int width, bool replaces) {
  extern __shared__ __align__(16) int words[];
  const Shared shared(words);
  const float2 scale{1 / (float)buffers.units[0], 1 / (float)buffers.units[1]};
  const BuiltRows built(partitioner, tree, level);
  if (built.listed_gradients) gradients = built.listed_gradients;
  for_each_part(built, width, packing, [&](Part part) {
    for (int shift = 0; shift < kDigits * kDigitBits; shift += kDigitBits) {
      const Target target{
          level.histogram(buffers.histograms, part.slot), bin_columns, packing, level, width, shift};
      bool is_replacing = replaces && part.may_replace();
      if (part.from == part.to && !is_replacing) return;
      for (;; is_replacing = false) {
        shared.clear();
        __syncthreads();
        int has_carried = false;  // A bool would take instructions for each row.
        part.for_each_stretch([&](Stretch stretch) {
          add_rows(shared, target, groups, gradients, scale, built.listed, built.listed_gradients, stretch,
                   has_carried);
        });
        if (!__syncthreads_or(has_carried && is_replacing)) break;
        target.clear(features);  // Those carries are lost, so it starts again.
      }
      shared.flush(target, features, is_replacing);
      __syncthreads();
    }
  });
}
