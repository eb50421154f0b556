// Sums floats exactly within a block. kernels/exact_sum.py explains the format.
#pragma once
#include "scan.cuh"

constexpr int kLimbs = 64, kThreads = 256;

// The limbs of one sum, or of two that take the even and the odd banks. A value goes to its bank in two short
// halves, so a block can take 2^20 values without overflow.
struct SharedLimbs {
  static constexpr int kLowBits = 14;
  int halves[kLimbs][2][kWarp];

  __device__ void clear() {
    for (int i = threadIdx.x; i < kLimbs * 2 * kWarp; i += kThreads) (&halves[0][0][0])[i] = 0;
    __syncthreads();
  }

  // The threads of a warp must each have a bank of their own.
  __device__ void add(float value, int bank, bool absolute) {
    const int bits = __float_as_int(value);
    const int stored = bits >> 23 & 255, exponent = max(stored, 1), limb = exponent / 4;
    const int units = ((bits & 0x7fffff) | (stored ? 0x800000 : 0)) << exponent % 4;
    const int sign = bits < 0 && !absolute && limb < kLimbs - 1 ? -1 : 1;
    atomicAdd(&halves[limb][0][bank], sign * (units & ((1 << kLowBits) - 1)));
    atomicAdd(&halves[limb][1][bank], sign * (units >> kLowBits));
  }

  // Adds to `limbs`, which is [sums][kLimbs].
  __device__ void flush(int sums, u64* limbs) const {
    __syncthreads();
    if (threadIdx.x >= kLimbs * sums) return;
    const int limb = threadIdx.x / sums;
    i64 sum = 0;
#pragma unroll 4
    for (int step = 0; step < kWarp; step += sums) {
      const int bank = (threadIdx.x + step) % kWarp;
      sum += halves[limb][0][bank] + (i64)halves[limb][1][bank] * (1 << kLowBits);
    }
    if (sum) atomicAdd(limbs + threadIdx.x % sums * kLimbs + limb, (u64)sum);
  }
};

// Writes `pair_of(row)` for all rows, and adds the absolute values of each half to its limbs.
template <class PairOf>
__device__ void write_and_sum_pairs(i64 rows, float2* pairs, u64* magnitudes, PairOf pair_of) {
  constexpr int kInFlight = 2;
  __shared__ SharedLimbs shared;
  shared.clear();
  const int bank = threadIdx.x % kWarp;
#pragma unroll 1
  for (i64 first = (i64)blockIdx.x * kThreads * kInFlight + threadIdx.x; first < rows;
       first += (i64)gridDim.x * kThreads * kInFlight) {
    float2 computed[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) computed[i] = pair_of(min(first + i * kThreads, rows - 1));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool is_row = first + i * kThreads < rows;
      const float2 pair = is_row ? computed[i] : float2{};
      if (is_row) pairs[first + i * kThreads] = pair;
      shared.add(bank % 2 ? pair.y : pair.x, bank, true);
      shared.add(bank % 2 ? pair.x : pair.y, bank ^ 1, true);
    }
  }
  shared.flush(2, magnitudes);
}
