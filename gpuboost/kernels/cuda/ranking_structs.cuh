// The layouts of kernels/ranking_structs.py, which says what the fields mean.
#pragma once

using i64 = long long;
using u64 = unsigned long long;

constexpr int kPairwise = 0, kNdcg = 1, kMap = 2;

struct GroupLayout {
  i64 rows, max_size;
  const i64* starts;
  const int* group_of;
};

struct SortOrder {
  i64* keys;
  int *rows, *slots;
};

struct SwapDeltas {
  i64 kind;
  const double *gains, *discounts, *inverse_ideals, *hits, *reciprocals;
};

struct PairSampling {
  i64 partners, divides_by_distance;
  const int* by_label;
  const i64 *equal_from, *equal_to, *positions;
};

struct PositionBias {
  i64 places;
  double scale;
  i64* costs;
  const double* factors;
};

struct LambdaSums {
  const double* scales;
  i64 *gradients, *hessians, *lambda_sums;
};

struct RocSums {
  const i64 *positive, *negative;
  i64 *before_slots, *before_tiles;
};

struct Group {
  int number, begin, end;
};

__device__ inline i64 thread_index() { return blockIdx.x * (i64)blockDim.x + threadIdx.x; }

__device__ inline Group group_around(const GroupLayout& layout, i64 slot) {
  const int number = layout.group_of[slot];
  return {number, (int)layout.starts[number], (int)layout.starts[number + 1]};
}
