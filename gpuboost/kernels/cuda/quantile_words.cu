// Makes and searches the words of data/binning/quantiles.py. Each kernel has a thread for each result.
#include "sort_keys.cuh"
#include "strided_matrix.cuh"

constexpr int kWeightBits = 20, kFeatureShift = 32 + kWeightBits;
constexpr i64 kKeyOffset = 1ll << 31;

__device__ i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void take_cells(StridedMatrix values, const i64* rows, const i64* columns, i64 width,
                                      i64 count, float* cells) {
  const i64 index = thread_index();
  if (index < count) cells[index] = values.at(rows[index / width], columns[index % width]);
}

// `weights` may be null.
extern "C" __global__ void pack_words(StridedMatrix values, const i64* weights, i64* words) {
  const i64 index = thread_index(), row = index / values.features, feature = index % values.features;
  if (row >= values.rows) return;
  const i64 key = order_key(values.at(row, feature)), weight = weights ? weights[row] : 0;
  words[index] = (feature << kFeatureShift) + ((key + kKeyOffset) << kWeightBits) + weight;
}

extern "C" __global__ void count_below(const i64* sorted, i64 size, const i64* queries, i64 count,
                                       i64* results) {
  const i64 index = thread_index();
  if (index >= count) return;
  const i64 query = queries[index];
  i64 low = 0, high = size;
  while (low < high) {
    const i64 middle = (low + high) / 2;
    if (sorted[middle] < query)
      low = middle + 1;
    else
      high = middle;
  }
  results[index] = low;
}

extern "C" __global__ void look_up(const i64* table, const i64* positions, i64 count, i64* results) {
  const i64 index = thread_index();
  if (index < count) results[index] = table[positions[index]];
}
