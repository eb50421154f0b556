// The layout of `StridedMatrix` in runtime/cuda/launch.py: a float32 matrix with any strides.
#pragma once
#include "structs.cuh"

struct StridedMatrix {
  const float* data;
  i64 rows, features, row_stride, feature_stride;

  __device__ float at(i64 row, i64 feature) const {
    return data[row * row_stride + feature * feature_stride];
  }
};
