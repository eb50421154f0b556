// Copies a tree's sampled columns into feature groups of their own. kernels/layouts.py explains the packing.
#include "scan.cuh"

constexpr int kThreads = 256;
constexpr int kMaxGroupWidth = 64, kMaxPerByte = 8;

// A thread for each row; blockIdx.y is the feature group, whose width is a multiple of 4.
extern "C" __global__ void copy_by_column(FeatureGroups groups, i64 columns, FeatureGroups column_major) {
  const i64 row = (i64)blockIdx.x * kThreads + threadIdx.x;
  if (row >= groups.rows) return;
  const int first = blockIdx.y * groups.width, end = min(first + groups.width, columns);
  for (int column = first; column < end; column += 4) {
    const u32 four = __ldg((const u32*)&groups.at(row, column));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < end) column_major.data[(column + i) * groups.rows + row] = four >> 8 * i;
    }
  }
}

// One block. Column 0 is always listed, since its histogram gives the root's sum.
extern "C" __global__ void list_columns(BinColumnTables bin_columns, const u8* in_tree,
                                        ColumnPacking packing) {
  int listed = 0;
  for (int first = 0; first < bin_columns.count; first += blockDim.x) {
    const int column = first + threadIdx.x;
    const bool is_wanted =
        column < bin_columns.count && (column == 0 || in_tree[bin_columns.feature[column]]);
    const int place = block_prefix(is_wanted, listed);
    if (is_wanted) packing.sources[place] = column;
  }
  for (int place = listed + threadIdx.x; place < packing.capacity; place += blockDim.x)
    packing.sources[place] = kNoColumn;
}

// A thread for each row; blockIdx.y is the feature group that it fills, whose width is a multiple of 16.
extern "C" __global__ void __launch_bounds__(kThreads)
    pack_columns(FeatureGroups column_major, ColumnPacking packing, FeatureGroups packed) {
  constexpr int kRun = 16;
  // [digit][byte of the group]. An unused place reads column 0, so that no load waits for a branch.
  __shared__ const u8* starts[kMaxPerByte][kMaxGroupWidth];
  const int width = packed.width, per_byte = packing.per_byte, first = blockIdx.y * width;
  for (int i = threadIdx.x; i < width * per_byte; i += kThreads) {
    const int column = max(packing.sources[first * per_byte + i], 0);
    starts[i % per_byte][i / per_byte] = column_major.data + column * column_major.rows;
  }
  __syncthreads();

  const i64 row = (i64)blockIdx.x * kThreads + threadIdx.x;
  if (row >= packed.rows) return;
  for (int run = 0; run < width; run += kRun) {
    u32 words[kRun / 4]{};
    // Past the last column, a run is left at zero.
    const int digits = packing.sources[(first + run) * per_byte] == kNoColumn ? 0 : per_byte;
    for (int digit = digits - 1; digit >= 0; --digit) {
      u32 bins[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) bins[i] = __ldg(starts[digit][run + i] + row);
#pragma unroll
      for (int i = 0; i < kRun / 4; ++i) {  // Four bytes at once: none of them can pass 255.
        words[i] = words[i] * (u32)packing.radix +
                   (bins[4 * i] | bins[4 * i + 1] << 8 | bins[4 * i + 2] << 16 | bins[4 * i + 3] << 24);
      }
    }
    *(uint4*)&packed.at(row, first + run) = {words[0], words[1], words[2], words[3]};
  }
}

// A thread for each row; blockIdx.y is the feature group that it fills, whose width is a multiple of 16.
extern "C" __global__ void __launch_bounds__(kThreads)
    merge_columns(FeatureGroups column_major, ColumnPacking packing, FeatureGroups merged) {
  constexpr int kRunCodes = 8;
  const i64 row = (i64)blockIdx.x * kThreads + threadIdx.x;
  if (row >= merged.rows) return;
  for (int byte = blockIdx.y * merged.width; byte < (blockIdx.y + 1) * merged.width; byte += 2 * kRunCodes) {
    u32 words[kRunCodes / 2]{};
#pragma unroll
    for (int i = 0; i < kRunCodes; ++i) {
      int code = 1;
#pragma unroll
      for (int member = 0; member < kColumnsPerCode; ++member) {
        const int column = packing.sources[(byte / 2 + i) * kColumnsPerCode + member];
        if (column != kNoColumn) code += __ldg(column_major.data + column * column_major.rows + row) - 1;
      }
      words[i / 2] |= max(code, 0) << 16 * (i % 2);  // A missing value is missing in every column.
    }
    *(uint4*)&merged.at(row, byte) = {words[0], words[1], words[2], words[3]};
  }
}
