// Sums the gradient pairs of sparse pages by bin.
#include "built_rows.cuh"
#include "carry.cuh"
#include "scan.cuh"
#include "sparse.cuh"

constexpr int kThreads = 1024, kThreadsPerRow = 4, kEntriesInFlight = 8;
// A node with more shared bins than this for each of a block's rows is summed in global memory, since
// flushing the bins would cost more than it saves.
constexpr int kMaxBinsPerRow = 64;
constexpr int kNotShared = -1;

__device__ void add_to(GradientSum* hist_bin, GradientSum sum) {
  if (sum.gradient) atomicAdd((u64*)&hist_bin->gradient, (u64)sum.gradient);
  if (sum.hessian) atomicAdd((u64*)&hist_bin->hessian, (u64)sum.hessian);
}

// The first bins of a batch's histogram, as 32-bit sums in a block's shared memory.
struct SharedBins {
  int count, features;
  int *gradients, *hessians;
  int* first_bins;  // By feature. Only a feature of one column, in this tree and this batch, is shared.

  __device__ SharedBins(int* words, int count, int features)
      : count(count),
        features(features),
        gradients(words),
        hessians(words + count),
        first_bins(words + 2 * count) {}

  __device__ void place_features(const Bins& bins, const Level& level, const BinColumnTables& bin_columns,
                                 const AllowedFeatures& allowed) const {
    for (int feature = threadIdx.x; feature < features; feature += kThreads) {
      const int column = bins.first_bin_columns[feature];
      const bool is_shared = bins.first_bin_columns[feature + 1] == column + 1 && level.has_column(column) &&
                             allowed.in_tree[feature] &&
                             bin_columns.first_bin[column + 1] - level.first_bin <= count;
      first_bins[feature] = is_shared ? bin_columns.first_bin[column] - level.first_bin : kNotShared;
    }
    for (int word = threadIdx.x; word < 2 * count; word += kThreads) gradients[word] = 0;
    __syncthreads();
  }

  __device__ void add(int bin, int2 pair, GradientSum* target) const {
    const int2 before{atomicAdd(gradients + bin, pair.x), atomicAdd(hessians + bin, pair.y)};
    carry(before.x, pair.x, &target[bin].gradient);
    carry(before.y, pair.y, &target[bin].hessian);
  }

  // Adds the sums to the target, and leaves zeros.
  __device__ void flush(GradientSum* target) const {
    __syncthreads();
    for (int bin = threadIdx.x; bin < count; bin += kThreads) {
      add_to(target + bin, {gradients[bin], hessians[bin]});
      gradients[bin] = hessians[bin] = 0;
    }
    __syncthreads();
  }
};

// A few threads share each row's entries.
template <class Add>
__device__ void for_each_entry(const Bins& bins, int row, Add add) {
  const i64 end = bins.starts[row + 1];
  for (i64 first = bins.starts[row] + threadIdx.x % kThreadsPerRow; first < end;
       first += kThreadsPerRow * kEntriesInFlight) {
    u32 entries[kEntriesInFlight];
#pragma unroll
    for (int i = 0; i < kEntriesInFlight; ++i)
      entries[i] = first + i * kThreadsPerRow < end ? bins.entries[first + i * kThreadsPerRow] : 0;
#pragma unroll
    for (u32 entry : entries) {
      if (entry & kCodeMask) add(entry >> kCodeBits, entry & kCodeMask);
    }
  }
}

// Blocks take equal shares of the rows. Each node's total goes to its first bin, for fill_missing.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    build_histograms(Bins bins, const float2* gradients, RowPartitioner partitioner, Tree tree, Level level,
                     BinColumnTables bin_columns, AllowedFeatures features, SplitBuffers buffers,
                     OutputStrides strides, i64 shared_bins, i64 shared_features) {
  extern __shared__ int words[];
  gradients = strides.own(gradients);
  buffers = strides.own(buffers);
  const BuiltRows built(partitioner, tree, level);
  const i64 total = built.end - built.begin;
  int begin = built.begin + total * blockIdx.x / gridDim.x;
  const int last = built.begin + total * (blockIdx.x + 1) / gridDim.x;
  if (begin == last) return;
  const SharedBins shared(words, shared_bins, shared_features);
  shared.place_features(bins, level, bin_columns, features);

  const float2 scale{(float)(1 / buffers.units[0]), (float)(1 / buffers.units[1])};
  const int first_slot = built.first_slot([&](int slot) { return built.spans[slot].end > begin; });
  for (int slot = first_slot; begin < last; ++slot) {
    GradientSum *histogram = level.histogram(buffers.histograms, slot),
                *of_batch = histogram + level.first_bin;
    const int offset = built.spans[slot].start - built.first_item(slot),
              end = min(built.spans[slot].end, last);
    const bool uses_shared = end - begin > shared.count / kMaxBinsPerRow;
    GradientSum all{};
    for (int item = begin + threadIdx.x / kThreadsPerRow; item < end; item += kThreads / kThreadsPerRow) {
      const int row = built.listed ? built.listed[item + offset] : item;
      const float2 given = built.listed_gradients ? built.listed_gradients[item + offset] : gradients[row];
      const GradientSum pair{__float2ll_rn(given.x * scale.x), __float2ll_ru(given.y * scale.y)};
      const int2 narrow{(int)pair.gradient, (int)pair.hessian};
      const bool fits = uses_shared && narrow.x == pair.gradient && narrow.y == pair.hessian;
      if (threadIdx.x % kThreadsPerRow == 0) all = all + pair;
      for_each_entry(bins, row, [&](int feature, int code) {
        const int first_bin = fits && feature < shared.features ? shared.first_bins[feature] : kNotShared;
        if (first_bin != kNotShared) return shared.add(first_bin + code, narrow, of_batch);
        if (!features.in_tree[feature]) return;
#pragma unroll 1
        for (int first = bins.first_bin_columns[feature], column = first;
             column < bins.first_bin_columns[feature + 1]; ++column) {
          if (level.has_column(column))
            add_to(histogram + bin_columns.first_bin[column] + bin_in(column - first, code), pair);
        }
      });
    }
    all = warp_prefix(all);
    if (threadIdx.x % kWarp == kWarp - 1) add_to(of_batch, all);
    if (uses_shared) shared.flush(of_batch);
    begin = end;
  }
}

// A warp for each of columns `first` to `end` in slot blockIdx.x. The batch's first column must come last.
extern "C" __global__ void fill_missing(Level level, BinColumnTables bin_columns, SplitBuffers buffers,
                                        i64 first, i64 end) {
  const int column = first + (blockIdx.y * blockDim.x + threadIdx.x) / kWarp;
  if (column >= end) return;
  GradientSum *histogram = level.histogram(buffers.histograms, blockIdx.x),
              *hist = histogram + bin_columns.first_bin[column], local{};
  for (int bin = 1 + threadIdx.x % kWarp; bin < bin_columns.bin_count(column); bin += kWarp)
    local = local + hist[bin];
  const GradientSum present = warp_prefix(local);
  if (threadIdx.x % kWarp == kWarp - 1) hist[kMissingBin] = histogram[level.first_bin] - present;
}
