// Turns float32 features into bins.
#include "strided_matrix.cuh"

constexpr int kThreads = 256;
constexpr int kBlockColumns = 32;

// Returns false once the table holds more than `limit` values. Which ones it holds then depends on
// timing, but whether that happens does not.
__device__ bool insert(int bits, int* table, int slots, int* count, int limit) {
  constexpr int kFree = -1;
  for (u32 slot = (u32)bits * 0x9E3779B1u >> 12;; ++slot) {
    int* entry = table + (slot & (slots - 1));
    int found = *entry;
    if (found == bits) return true;
    if (*(volatile int*)count > limit) return false;
    if (found == kFree) found = atomicCAS(entry, kFree, bits);
    if (found == kFree) atomicAdd(count, 1);
    if (found == kFree || found == bits) return true;
  }
}

// A thread keeps to one feature, so those of a continuous feature all give up after a few rows. They stay
// with their warp, since threads that have parted would load a row one at a time.
extern "C" __global__ void collect_distinct(StridedMatrix values, int* tables, i64 slots, int* counts,
                                            i64 limit) {
  constexpr int kRowsPerBlock = kThreads / kBlockColumns, kInFlight = 4, kRecentValues = 8;
  const int wanted = blockIdx.y * kBlockColumns + threadIdx.x % kBlockColumns;
  const int feature = min(wanted, (int)values.features - 1);
  const i64 step = gridDim.x * kRowsPerBlock;
  bool is_open = feature == wanted;
  float recent[kRecentValues];  // A table is a cache line for each thread, so most values must not reach it.
  for (float& value : recent) value = __int_as_float(-1);
  for (i64 first = blockIdx.x * kRowsPerBlock + threadIdx.x / kBlockColumns;
       first < values.rows && __any_sync(0xffffffff, is_open); first += kInFlight * step) {
    float loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)  // The sum makes -0 into 0.
      loaded[i] = values.at(min(first + i * step, values.rows - 1), feature) + 0.0f;
#pragma unroll
    for (float value : loaded) {
      bool is_known = value != value;
#pragma unroll
      for (float other : recent) is_known |= value == other;
      if (is_known || !is_open) continue;
      is_open = insert(__float_as_int(value), tables + feature * slots, slots, counts + feature, limit);
#pragma unroll
      for (int i = kRecentValues - 1; i; --i) recent[i] = recent[i - 1];
      recent[0] = value;
    }
  }
}

__device__ int category_bin(float code, int first_category) {
  const int local = (int)code - first_category;
  return local >= 0 && local < kValuesPerColumn ? kFirstCategoryBin + local : kOtherColumnsBin;
}

// `cuts` strides over the other columns. NaN pads it, and is at or below no value.
__device__ int numeric_bin(float value, const float* cuts) {
  int passed = 0;
#pragma unroll
  for (int step = kBins / 2; step; step /= 2) {
    if (cuts[(passed + step - 1) * kBlockColumns] <= value) passed += step;
  }
  return 1 + passed;
}

// A block bins up to 32 columns. Each thread of a warp has its column's cuts in a shared-memory bank of its
// own, so the searches never conflict. `column_major` is a second layout to fill, as far as it has rows.
extern "C" __global__ void __launch_bounds__(kThreads)
    bin_rows(StridedMatrix values, BinColumnTables bin_columns, FeatureGroups groups,
             FeatureGroups column_major, i64 first_row) {
  constexpr int kRowsPerThread = 8;
  __shared__ float cuts[kBins * kBlockColumns];
  __shared__ u8 staged[kThreads * kRowsPerThread + 4 * kBlockColumns];

  const int width = min(1 << groups.width_log2, kBlockColumns), rows_per_step = kThreads / width;
  const int batch_rows = rows_per_step * kRowsPerThread;
  const int staged_stride = batch_rows + 4;  // Puts each column in another bank.
  const int first_column = blockIdx.y * width, local = threadIdx.x % width, column = first_column + local;
  const bool is_padding = column >= bin_columns.count, is_in_group = groups.data && groups.has(column);
  const int feature = is_padding ? 0 : bin_columns.feature[column];
  const int first_category = is_padding ? -1 : bin_columns.first_category[column];
  for (int cut = threadIdx.x / kBlockColumns; cut < kBins; cut += kThreads / kBlockColumns) {
    cuts[cut * kBlockColumns + threadIdx.x % kBlockColumns] =
        is_padding ? 0 : bin_columns.cuts[(i64)column * kBins + cut];
  }
  __syncthreads();

  for (i64 batch = (i64)blockIdx.x * batch_rows; batch < values.rows; batch += (i64)gridDim.x * batch_rows) {
    const int count = min((i64)batch_rows, values.rows - batch);
    float loaded[kRowsPerThread];
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      const int row = i * rows_per_step + threadIdx.x / width;
      loaded[i] = row < count ? values.at(batch + row, feature) : 0;
    }
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      const int row = i * rows_per_step + threadIdx.x / width;
      int bin = numeric_bin(loaded[i], cuts + threadIdx.x % kBlockColumns);
      if (first_category >= 0) bin = category_bin(loaded[i], first_category);
      if (is_padding || loaded[i] != loaded[i]) bin = kMissingBin;
      if (is_in_group && row < count) groups.at(first_row + batch + row, column) = bin;
      staged[local * staged_stride + row] = bin;
    }
    if (first_row + batch >= column_major.rows) continue;
    __syncthreads();
    for (int item = threadIdx.x; item < width * batch_rows; item += kThreads) {
      const int in_block = item / batch_rows, row = item % batch_rows;
      if (row < count && first_row + batch + row < column_major.rows &&
          first_column + in_block < bin_columns.count) {
        column_major.at(first_row + batch + row, first_column + in_block) =
            staged[in_block * staged_stride + row];
      }
    }
    __syncthreads();
  }
}
