// The checksum of data/ingest/checksum.py. Sums modulo 2^64 are the same in any order.
#include "sort_keys.cuh"
#include "strided_matrix.cuh"

__device__ u64 position_key(u64 position) {
  u64 mixed = (position + 1) * 0x9E3779B97F4A7C15ull;
  mixed = (mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9ull;
  return (mixed ^ (mixed >> 29)) | 1;
}

// The threads stride over the cells, row after row. A carry saves a division for each cell.
extern "C" __global__ void add_checksum(StridedMatrix values, i64 first_row, i64 first_column, u64* total) {
  const i64 first = (i64)blockIdx.x * blockDim.x + threadIdx.x, step = (i64)gridDim.x * blockDim.x;
  const i64 row_step = step / values.features, column_step = step % values.features;
  u64 sum = 0;
  for (i64 row = first / values.features, column = first % values.features; row < values.rows;) {
    const u32 key = order_key(values.at(row, column));
    sum += key * position_key(first_row + row) * position_key(first_column + column);
    row += row_step, column += column_step;
    if (column >= values.features) ++row, column -= values.features;
  }
  for (int distance = warpSize / 2; distance; distance /= 2)
    sum += __shfl_down_sync(0xffffffff, sum, distance);
  if (threadIdx.x % warpSize == 0) atomicAdd(total, sum);
}
