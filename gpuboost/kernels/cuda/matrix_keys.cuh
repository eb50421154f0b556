// A float32 matrix with any strides, and the keys of data/sort_keys.py, which sort as its values do.
#pragma once
#include "structs.cuh"

constexpr int kMissingKey = 0x7FFFFFFF;

// The values are read as bits.
struct StridedMatrix {
  const int* data;
  i64 rows, columns, row_stride, column_stride;

  __device__ int at(i64 row, i64 column) const { return data[row * row_stride + column * column_stride]; }
};

__device__ inline int order_key(int bits) {
  constexpr int kInfinity = 0x7F800000, kSmallestNormal = 0x00800000;
  const int magnitude = bits & kMissingKey;
  if (magnitude > kInfinity) return kMissingKey;
  const int key = magnitude < kSmallestNormal ? 0 : min(magnitude, kInfinity - 1);
  return bits < 0 ? -key : key;
}
