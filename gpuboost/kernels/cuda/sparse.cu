// Bins, gathers and partitions the rows of sparse pages.
#include "sparse.cuh"
constexpr int kPartitionBlocks = 4;
// After Bins, for which it makes its kernels.
#include "partition.cuh"

constexpr int kThreadsPerRow = 8;

extern "C" __global__ void bin_entries(const int* features, const float* values, i64 count,
                                       BinColumnTables bin_columns, Bins bins, i64 first) {
  const i64 item = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (item >= count) return;
  const int feature = features[item];
  const float value = values[item];
  int code = value == value;
  for (int column = bins.first_bin_columns[feature]; column < bins.first_bin_columns[feature + 1]; ++column) {
    int passed = 0;
    for (int step = kBins / 2; step; step /= 2)
      passed += step * (bin_columns.cuts[(i64)column * kBins + passed + step - 1] <= value);
    code += passed;
  }
  bins.entries[first + item] = (u32)feature << kCodeBits | code;
}

extern "C" __global__ void take_entries(Bins bins, const int* chosen, i64 count, const i64* starts,
                                        u32* taken, i64 capacity) {
  const i64 item = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / kThreadsPerRow;
  if (item >= count) return;
  const i64 shift = bins.starts[chosen[item]] - starts[item], end = min(starts[item + 1], capacity);
  for (i64 index = starts[item] + threadIdx.x % kThreadsPerRow; index < end; index += kThreadsPerRow)
    taken[index] = bins.entries[index + shift];
}
