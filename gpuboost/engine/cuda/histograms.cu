// Sums gradient pairs by bin. The sums are integers, so the order of the atomics cannot show in them.
#include "built_rows.cuh"

constexpr int kThreads = 1024;
constexpr int kColumns = 32;
constexpr int kRowsInFlight = 6;
// Blocks add rows side by side but queue in the L2 cache to write their sums out, each for as long as it
// takes to add this many rows. On few rows, the total is least with a number of blocks between.
constexpr float kRowsPerFlush = 35;

// One tile of one node, as int32 [bin][gradient, hessian][column] in shared memory.
//
// A column is a bank. Eight threads read 32 bytes of bins, a word each, and the four such groups of a
// warp start on different bytes of their words: so 32 threads always touch 32 banks, whatever the data.
// A tile of fewer than 32 lanes is repeated across the columns, and takes more rows at a time.
struct SharedHistogram {
  static constexpr int kWords = kBins * 2 * kColumns;
  int* cells;
  Lanes lanes;
  Level level;
  int width;

  __device__ int first_lane() const { return ((int)level.first_lane & -width) + blockIdx.y * width; }
  __device__ int lane_of(int column) const { return first_lane() + (column & (width - 1)); }
  __device__ static int first_byte() { return threadIdx.x / 8 % 4; }
  __device__ static int column_at(int step) { return threadIdx.x % 8 * 4 + (first_byte() + step) % 4; }

  __device__ void clear() const {
    for (int i = threadIdx.x; i < kWords / 4; i += kThreads) ((int4*)cells)[i] = {};
  }

  // The sign bit tells whether adding `value` to `before` overflowed.
  __device__ static int overflow(int before, int value) {
    const int after = (u32)before + (u32)value;
    return (before ^ after) & (value ^ after);
  }

  __device__ void add(u32 four_bins, int2 pair, Sum* histogram) const {
    four_bins = __funnelshift_r(four_bins, four_bins, 8 * first_byte());
    int2 before[4];
    int overflows = 0;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      // A bin takes 256 bytes, so an address is just two bytes side by side.
      int* cell = (int*)((char*)cells + __byte_perm(four_bins, 4 * column_at(step), 0x5504 + 0x10 * step));
      before[step] = {atomicAdd(cell, pair.x), atomicAdd(cell + kColumns, pair.y)};
      overflows |= overflow(before[step].x, pair.x) | overflow(before[step].y, pair.y);
    }
    if (overflows >= 0) return;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int lane = lane_of(column_at(step));
      if (!level.has_lane(lane)) continue;
      Sum* cell = histogram + lanes.first_cell[lane] + (four_bins >> 8 * step & 255);
      carry(before[step].x, pair.x, &cell->gradient);
      carry(before[step].y, pair.y, &cell->hessian);
    }
  }

  // What wrapped around in shared memory goes straight to the 64-bit sum.
  __device__ static void carry(int before, int value, i64* sum) {
    if (overflow(before, value) < 0) atomicAdd((u64*)sum, value > 0 ? 1ll << 32 : -(1ll << 32));
  }

  // Four neighbouring threads fill one memory sector, since the L2 cache does atomics a sector at a time.
  __device__ static int flushed_column() { return threadIdx.x / 4 % kColumns; }

  __device__ void flush(Sum* histogram) const {
    const int column = flushed_column(), lane = lane_of(column);
    u64* sums = (u64*)(histogram + lanes.first_cell[lane]);
    const int count = 2 * lanes.cells(lane);
    for (int i = threadIdx.x / (4 * kColumns) * 4 + threadIdx.x % 4; i < count; i += kThreads / kColumns) {
      const int cell = cells[i * kColumns + column];
      cells[i * kColumns + column] = 0;
      if (cell) atomicAdd(sums + i, (u64)(i64)cell);
    }
  }
};

// Adds rows `begin` to `end` of `listed`, or of the page itself if there is no list.
__device__ void add_rows(const SharedHistogram& shared, Tiles tiles, const float2* gradients, float2 scale,
                         const int* listed, int begin, int end, Sum* histogram) {
  const int words_log2 = tiles.width_log2 - 2, rows_per_step = kThreads >> words_log2;
  const u32* words = (const u32*)&tiles.at(0, shared.first_lane()) + threadIdx.x % (1 << words_log2);
  for (int first = begin + (threadIdx.x >> words_log2); first < end; first += rows_per_step * kRowsInFlight) {
    int rows[kRowsInFlight];
    u32 bins[kRowsInFlight];
    float2 pairs[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int item = min(first + i * rows_per_step, end - 1);
      rows[i] = listed ? __ldg(listed + item) : item;
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      bins[i] = __ldg(words + ((i64)rows[i] << words_log2));
      pairs[i] = __ldg(gradients + rows[i]);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (first + i * rows_per_step >= end) break;
      shared.add(bins[i], {__float2int_rn(pairs[i].x * scale.x), __float2int_ru(pairs[i].y * scale.y)},
                 histogram);
    }
  }
}

// blockIdx.y is the tile. The blocks of a tile take equal shares of the rows of all nodes to build.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    build_histograms(Tiles tiles, const float2* gradients, Routes routes, Tree tree, Level level, Lanes lanes,
                     Features features, Search search) {
  extern __shared__ __align__(16) int cells[];
  const BuiltRows built(routes, tree, level);
  const int total = built.end - built.begin;
  const i64 share = max((total + gridDim.x - 1) / gridDim.x, (u32)sqrtf(kRowsPerFlush * total * gridDim.y));
  int done = built.begin + min(blockIdx.x * share, (i64)total);
  const int last = min(done + share, (i64)built.end);
  if (done == last) return;

  const SharedHistogram shared{cells, lanes, level, 1 << tiles.width_log2};
  const float2 scale{(float)(1 / search.units[0]), (float)(1 / search.units[1])};
  const int lane = shared.lane_of(shared.flushed_column());
  const bool flushes = level.has_lane(lane) && (lane == 0 || features.in_tree[lanes.feature[lane]]);
  shared.clear();
  for (int slot = built.slot_of(done); done < last; ++slot) {
    const int end = min(built.spans[slot].end, last);
    if (end == done) continue;
    const int offset = built.offset(slot);
    Sum* histogram = level.histogram(search.histograms, slot);
    __syncthreads();
    add_rows(shared, tiles, gradients, scale, built.listed, done + offset, end + offset, histogram);
    __syncthreads();
    if (flushes) shared.flush(histogram);
    done = end;
  }
}
