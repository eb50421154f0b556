// Copies to or from the next row of a buffer, which a graph cannot be told by an argument.
#include "structs.cuh"

// Each block counts the calls for itself, since it cannot know when the others have read a shared count.
extern "C" __global__ void copy_in_turn(const i64* source, i64 source_rows, i64* target, i64 target_rows,
                                        i64 words, i64* counters) {
  const i64 turn = counters[blockIdx.x];
  __syncthreads();
  if (threadIdx.x == 0) counters[blockIdx.x] = turn + 1;
  source += min(turn, source_rows - 1) * words;
  target += min(turn, target_rows - 1) * words;
  for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x)
    target[i] = source[i];
}
