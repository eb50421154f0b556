// Sums gradient pairs by bin. The sums are integers, so the order of the atomics cannot show in them.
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

// blockIdx.y says which.
__device__ int columns_per_block(FeatureGroups groups) { return min(1 << groups.width_log2, kWarp); }

// A block's part of one node's rows.
struct Part {
  int slot, begin, end;  // Places in the list.
  bool is_first, is_all;

  __device__ bool may_replace() const { return is_all && end - begin <= kMaxRowsToReplace; }
};

// The blocks of some columns take equal shares of the work, which is each node's own cost and then its rows.
template <class Visit>
__device__ void for_each_part(const BuiltRows& built, int width, Visit visit) {
  const i64 per_node = kBinsPerNode >> (__ffs(width) - 1),
            total = built.end - built.begin + per_node * built.slots;
  const i64 even = __float2ll_ru(__fdiv_ru(__ll2float_ru(total), gridDim.x));
  const i64 share = max(even, (i64)sqrtf(kRowsPerFlush * total * (gridDim.y * gridDim.z)));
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
template <int kRunWords>
__device__ bool add_rows(const SharedHistogram<kRunWords>& shared, const Target& target, FeatureGroups groups,
                         const float2* gradients, float2 scale, const int* listed, Part part) {
  const u32 runs = target.width / shared.kRunBanks, step = blockDim.x / runs, last = part.end - 1;
  const u32 row_bytes = groups.width, first_column = target.stored_column(threadIdx.x * shared.kRunBanks);
  const u8* bins = &groups.at(0, first_column);
  u32 index = part.begin + threadIdx.x / runs;
  if (index >= part.end || !groups.has(first_column)) return false;
  const auto row_at = [&](u32 index) -> u32 {
    return listed ? __ldg(listed + min(index, last)) : min(index, last);
  };
  const auto run_of = [&](u32 row) { return *(const Run<kRunWords>*)(bins + (u64)row * row_bytes); };

  // While a row is added, the next one's bins are on their way, and the number of the one after.
  u32 row = row_at(index), next_row = row_at(index + step);
  Run<kRunWords> next_run = run_of(row);
  float2 next_pair = __ldg(gradients + row);
  bool has_carried = false;
  for (; index <= last; index += step) {
    const Run<kRunWords> run = next_run;
    const Addend addend(digit_of(next_pair, scale, target.shift));
    next_run = run_of(next_row);
    next_pair = __ldg(gradients + next_row);
    next_row = row_at(index + 2 * step);
    has_carried |= shared.add(run, addend, target);
  }
  return has_carried;
}

// With `replaces`, only clear_shared_nodes need come before: a small node that one block has whole is written
// once, and not cleared and then added to. That is not for several digits.
template <int kRunWords>
__device__ void build(FeatureGroups groups, ColumnPacking packing, const float2* gradients,
                      RowPartitioner partitioner, Tree tree, Level level, BinColumnTables bin_columns,
                      AllowedFeatures features, SplitBuffers buffers, bool replaces) {
  extern __shared__ __align__(16) int words[];
  const int width = columns_per_block(groups);
  const SharedHistogram<kRunWords> shared(words);
  const float2 scale{1 / (float)buffers.units[0], 1 / (float)buffers.units[1]};
  const BuiltRows built(partitioner, tree, level);
  for_each_part(built, width, [&](Part part) {
    for (int shift = 0; shift < kDigits * kDigitBits; shift += kDigitBits) {
      const Target target{
          level.histogram(buffers.histograms, part.slot), bin_columns, packing, level, width, shift};
      bool is_replacing = replaces && part.may_replace();
      if (part.begin == part.end && !is_replacing) return;
      for (;; is_replacing = false) {
        shared.clear();
        __syncthreads();
        const bool has_carried = add_rows(shared, target, groups, gradients, scale, built.listed, part);
        if (!__syncthreads_or(has_carried && is_replacing)) break;
        target.clear(features);  // Those carries are lost, so it starts again.
      }
      shared.flush(target, features, is_replacing);
      __syncthreads();
    }
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    build_histograms(FeatureGroups groups, ColumnPacking packing, const float2* gradients,
                     RowPartitioner partitioner, Tree tree, Level level, BinColumnTables bin_columns,
                     AllowedFeatures features, SplitBuffers buffers, OutputStrides strides, i64 replaces) {
  build<4>(groups, packing, strides.own(gradients), partitioner, tree, level, bin_columns, features,
           strides.own(buffers), replaces);
}

// For feature groups of fewer than 16 columns.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    build_narrow_histograms(FeatureGroups groups, ColumnPacking packing, const float2* gradients,
                            RowPartitioner partitioner, Tree tree, Level level, BinColumnTables bin_columns,
                            AllowedFeatures features, SplitBuffers buffers, OutputStrides strides,
                            i64 replaces) {
  build<1>(groups, packing, strides.own(gradients), partitioner, tree, level, bin_columns, features,
           strides.own(buffers), replaces);
}

// On the same grid: clears the nodes that build_histograms will add to.
extern "C" __global__ void __launch_bounds__(kThreads)
    clear_shared_nodes(FeatureGroups groups, ColumnPacking packing, RowPartitioner partitioner, Tree tree,
                       Level level, BinColumnTables bin_columns, AllowedFeatures features,
                       SplitBuffers buffers, OutputStrides strides) {
  const int width = columns_per_block(groups);
  buffers = strides.own(buffers);
  for_each_part(BuiltRows(partitioner, tree, level), width, [&](Part part) {
    if (part.is_first && !part.may_replace())
      Target{level.histogram(buffers.histograms, part.slot), bin_columns, packing, level, width}.clear(
          features);
  });
}
