// Sorts int64 keys by their high halves, stably, one byte at a time from the lowest. A pass is three kernels.
#include "scan.cuh"

constexpr int kThreads = 256, kDigitValues = 256, kKeysPerThread = 8;
constexpr int kWarps = kThreads / kWarp, kTile = kThreads * kKeysPerThread;

__device__ int digit_of(i64 key, int shift) { return ((u64)key ^ 1ull << 63) >> shift & (kDigitValues - 1); }

// A warp takes a run of its block's tile, so that earlier warps have earlier keys.
__device__ i64 index_of(int step) {
  return (i64)blockIdx.x * kTile + (threadIdx.x / kWarp * kKeysPerThread + step) * kWarp +
         threadIdx.x % kWarp;
}

// A block for each tile. `counts` is [digit][tile].
extern "C" __global__ void count_digits(const i64* keys, i64 count, i64 shift, int* counts) {
  __shared__ int in_tile[kDigitValues];
  in_tile[threadIdx.x] = 0;
  int digits[kKeysPerThread];
#pragma unroll
  for (int i = 0; i < kKeysPerThread; ++i) digits[i] = digit_of(keys[min(index_of(i), count - 1)], shift);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kKeysPerThread; ++i) {
    if (index_of(i) < count) atomicAdd(in_tile + digits[i], 1);
  }
  __syncthreads();
  counts[threadIdx.x * gridDim.x + blockIdx.x] = in_tile[threadIdx.x];
}

// A block for each digit: turns each count into that of the tiles before it, and writes the digit's total.
extern "C" __global__ void sum_digit_counts(int* counts, i64 tiles, int* totals) {
  int* own = counts + blockIdx.x * tiles;
  int total = 0;
  for (int first = 0; first < tiles; first += blockDim.x) {
    const int tile = first + threadIdx.x, before = block_prefix(tile < tiles ? own[tile] : 0, total);
    if (tile < tiles) own[tile] = before;
  }
  if (threadIdx.x == 0) totals[blockIdx.x] = total;
}

// A block for each tile.
extern "C" __global__ void __launch_bounds__(kThreads)
    move_by_digit(const i64* keys, i64 count, i64 shift, const int* counts, const int* totals, i64* out) {
  __shared__ int starts[kWarps][kDigitValues];  // At first, how many keys each warp has of each digit.
  const int thread = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  i64 own[kKeysPerThread];
#pragma unroll
  for (int i = 0; i < kKeysPerThread; ++i) own[i] = keys[min(index_of(i), count - 1)];
  for (int other = 0; other < kWarps; ++other) starts[other][threadIdx.x] = 0;
  int all = 0;
  int start = counts[threadIdx.x * gridDim.x + blockIdx.x] + block_prefix(totals[threadIdx.x], all);

  // Copies of the last key fill the last tile. They rank behind all others, and are not written.
  int ranks[kKeysPerThread];
#pragma unroll
  for (int i = 0; i < kKeysPerThread; ++i) {
    const int digit = digit_of(own[i], shift);
    const u32 peers = __match_any_sync(kWholeWarp, digit), earlier = peers & ((1u << thread) - 1);
    ranks[i] = starts[warp][digit] + __popc(earlier);
    __syncwarp();
    if (!earlier) starts[warp][digit] += __popc(peers);
    __syncwarp();
  }
  __syncthreads();
  for (int other = 0; other < kWarps; ++other) {
    const int of_warp = starts[other][threadIdx.x];
    starts[other][threadIdx.x] = start;
    start += of_warp;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kKeysPerThread; ++i) {
    if (index_of(i) < count) out[starts[warp][digit_of(own[i], shift)] + ranks[i]] = own[i];
  }
}
