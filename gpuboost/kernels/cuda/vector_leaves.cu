// The passes over the rows for a tree with vector leaves: the sketch, the leaves' sums, and the margins.
#include "structs.cuh"

// A thread for each row. blockIdx.y is the sketch's output.
extern "C" __global__ void sketch_gradients(const float2* gradients, i64 rows, const int* members,
                                            i64 outputs, const int* chosen, float2* sketch, i64 sketch_rows) {
  const i64 row = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  float2 sum = {0, 0};
  for (i64 place = blockIdx.y; place < outputs; place += gridDim.y) {
    const float2 pair = gradients[(members[place] >> 1) * rows + row];
    sum.x += members[place] & 1 ? -pair.x : pair.x;
    sum.y += pair.y;
  }
  sketch[blockIdx.y * sketch_rows + (chosen ? chosen[row] : row)] = sum;
}

// blockIdx.y is the output. A small tree's leaves are summed in shared memory first, or all blocks would
// queue at a few addresses. Only unsigned integers add atomically, which gives the same bits.
extern "C" __global__ void sum_by_leaf(const float2* gradients, i64 rows, const double* units,
                                       const float* leaves, i64 nodes, i64 is_staged, u64* all_sums) {
  extern __shared__ u64 staged[];
  u64* const sums = all_sums + blockIdx.y * 2 * nodes;
  const int staged_words = is_staged ? 2 * nodes : 0;
  for (int word = threadIdx.x; word < staged_words; word += blockDim.x) staged[word] = 0;
  __syncthreads();
  const float gradient_scale = 1 / units[2 * blockIdx.y], hessian_scale = 1 / units[2 * blockIdx.y + 1];
  for (i64 row = (i64)blockIdx.x * blockDim.x + threadIdx.x; row < rows; row += (i64)gridDim.x * blockDim.x) {
    const float2 pair = gradients[blockIdx.y * rows + row];
    u64* const leaf = (is_staged ? staged : sums) + 2 * (int)leaves[row];
    atomicAdd(leaf, (u64)__float2ll_rn(pair.x * gradient_scale));
    atomicAdd(leaf + 1, (u64)__float2ll_ru(pair.y * hessian_scale));
  }
  __syncthreads();
  for (int word = threadIdx.x; word < staged_words; word += blockDim.x)
    if (staged[word]) atomicAdd(sums + word, staged[word]);
}

// A thread for each row.
extern "C" __global__ void add_leaf_vectors(const float* leaves, i64 rows, const float* values, i64 outputs,
                                            i64 nodes, double scale, float* margins) {
  const i64 row = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  const int leaf = leaves[row];
  for (i64 output = 0; output < outputs; ++output)
    margins[output * rows + row] += values[output * nodes + leaf] * (float)scale;
}
