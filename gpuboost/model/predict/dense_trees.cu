// Traversal of complete trees of one depth, with one thread for each row; blockIdx.y is the output.
// dense_trees.py explains the layout.
#include "packed.cuh"

using u32 = unsigned int;

constexpr int kMaxThreads = 512, kTreesAtOnce = 4;
constexpr u32 kNegated = 0x80000000, kFirstContinues = 1 << 30, kPlaceMask = (1 << 29) - 1;

struct DenseTrees {
  const int4* words;
  const uint4* deep_splits;
  const int* features;
  i64 depth;
};

// Gives each row a bank of its own: the rows of a warp ask for different features. It loads 8 values of 4
// rows at a time, which is between what global memory and the banks like best.
__device__ void stage_rows(StridedMatrix values, const int* features, int count, float* staged) {
  for (int place = threadIdx.x % 8; place < count; place += 8) {
    const float* column = values.data + features[place] * values.feature_stride;
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const int own = threadIdx.x / 8 + step * blockDim.x / 8;
      const i64 row = min((i64)blockIdx.x * blockDim.x + own, values.rows - 1);
      staged[place * blockDim.x + own] = __ldg(column + row * values.row_stride);
    }
  }
}

// Goes on down several trees at once, so that their loads overlap, until each child is a leaf's value.
template <class ValueOf>
__device__ void follow_deep_splits(const uint4* deep_splits, ValueOf value_of, u32 (&children)[kTreesAtOnce],
                                   u32 (&continues)[kTreesAtOnce]) {
  while (true) {
    uint4 splits[kTreesAtOnce];
    u32 any = 0;
#pragma unroll
    for (int i = 0; i < kTreesAtOnce; ++i) {
      splits[i] = continues[i] ? __ldg(deep_splits + children[i]) : uint4{0, 0, children[i], children[i]};
      any |= continues[i];
    }
    if (!any) return;
#pragma unroll
    for (int i = 0; i < kTreesAtOnce; ++i) {
      const bool is_second = value_of(splits[i].y) >= __uint_as_float(splits[i].x);
      children[i] = is_second ? splits[i].w : splits[i].z;
      continues[i] = splits[i].y & kFirstContinues >> is_second;
    }
  }
}

// With `kIsWide`, features past the first `staged_count` are read where they lie. `trees` are each output's.
template <bool kIsWide>
__device__ void add(StridedMatrix values, DenseTrees dense, u32 staged_count, int batch, int trees,
                    int parallel_trees, float* margins) {
  extern __shared__ int4 shared[];
  const int depth = dense.depth, tree_size = (3 << depth) / 4;
  float* staged = (float*)(shared + batch * tree_size);
  stage_rows(values, dense.features, staged_count, staged);
  const i64 row = (i64)blockIdx.x * blockDim.x + threadIdx.x, last = min(row, values.rows - 1);
  const auto value_of = [&](u32 word) {
    const u32 place = word & kPlaceMask;
    const float value =
        kIsWide && place >= staged_count
            ? __ldg(values.data + last * values.row_stride +
                    __ldg(dense.features + place) * values.feature_stride)
            : *(float*)((char*)(staged + threadIdx.x) + word * (4 * blockDim.x));  // Drops the flags.
    return __uint_as_float(__float_as_uint(value) ^ (word & kNegated));
  };

  float margin = margins[blockIdx.y * values.rows + last];
  for (int first = 0; first < trees; first += batch) {
    const int count = min(batch, trees - first);
    __syncthreads();
    for (int slot = threadIdx.x / 32; slot < count; slot += blockDim.x / 32) {
      const int own = first + slot;
      const i64 tree =
          ((i64)(own / parallel_trees) * gridDim.y + blockIdx.y) * parallel_trees + own % parallel_trees;
#pragma unroll 6
      for (int i = threadIdx.x % 32; i < tree_size; i += 32)
        shared[slot * tree_size + i] = __ldg(dense.words + tree * tree_size + i);
    }
    __syncthreads();
    for (int slot = 0; slot < count; slot += kTreesAtOnce) {
      const uint2* splits[kTreesAtOnce];
      u32 nodes[kTreesAtOnce];
#pragma unroll
      for (int i = 0; i < kTreesAtOnce; ++i) {
        splits[i] = (const uint2*)(shared + min(slot + i, count - 1) * tree_size);
        nodes[i] = 1;
      }
#pragma unroll 2
      for (int level = 0; level < depth; ++level) {
#pragma unroll
        for (int i = 0; i < kTreesAtOnce; ++i) {
          const uint2 split = splits[i][nodes[i]];
          nodes[i] = 2 * nodes[i] + (value_of(split.y) >= __uint_as_float(split.x));
        }
      }
      u32 children[kTreesAtOnce], continues[kTreesAtOnce];
#pragma unroll
      for (int i = 0; i < kTreesAtOnce; ++i) children[i] = ((const u32*)splits[i])[(1 << depth) + nodes[i]];
      if (dense.deep_splits) {
#pragma unroll
        for (int i = 0; i < kTreesAtOnce; ++i)
          continues[i] = splits[i][nodes[i] / 2].y & kFirstContinues >> nodes[i] % 2;
        follow_deep_splits(dense.deep_splits, value_of, children, continues);
      }
#pragma unroll
      for (int i = 0; i < kTreesAtOnce; ++i) {  // In tree order, as the CPU adds.
        if (slot + i < count) margin += __uint_as_float(children[i]);
      }
    }
  }
  if (row < values.rows) margins[blockIdx.y * values.rows + row] = margin;
}

extern "C" __global__ void __launch_bounds__(kMaxThreads)
    add_margins(StridedMatrix values, DenseTrees dense, i64 staged, i64 batch, i64 trees, i64 parallel_trees,
                float* margins) {
  add<false>(values, dense, staged, batch, trees, parallel_trees, margins);
}
extern "C" __global__ void __launch_bounds__(kMaxThreads)
    add_margins_of_wide(StridedMatrix values, DenseTrees dense, i64 staged, i64 batch, i64 trees,
                        i64 parallel_trees, float* margins) {
  add<true>(values, dense, staged, batch, trees, parallel_trees, margins);
}
