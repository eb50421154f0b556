// Prefix sums over a warp and over a block.
#pragma once
#include "structs.cuh"

constexpr int kWarp = 32;
constexpr u32 kWholeWarp = 0xffffffff;

template <class Integer>
__device__ Integer from_below(Integer value, int distance) {
  return __shfl_up_sync(kWholeWarp, value, distance);
}
__device__ inline GradientSum from_below(GradientSum value, int distance) {
  return {__shfl_up_sync(kWholeWarp, value.gradient, distance),
          __shfl_up_sync(kWholeWarp, value.hessian, distance)};
}

__device__ inline GradientSum from_thread(GradientSum value, int thread) {
  return {__shfl_sync(kWholeWarp, value.gradient, thread), __shfl_sync(kWholeWarp, value.hessian, thread)};
}

// The sum over this thread and those before it in its warp.
template <class T>
__device__ T warp_prefix(T value) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T below = from_below(value, distance);
    if (threadIdx.x % kWarp >= distance) value = value + below;
  }
  return value;
}

// Calls visit(item, bin, sum of the bins up to and with it), and returns the sum of all. Each thread of the
// warp takes a run of the items.
template <class BinOf, class Visit>
__device__ GradientSum scan(int items, BinOf bin_of, Visit visit) {
  const int run = (items + kWarp - 1) / kWarp, begin = threadIdx.x % kWarp * run,
            end = min(begin + run, items);
  GradientSum local{};
  for (int item = begin; item < end; ++item) local = local + bin_of(item);
  GradientSum through = warp_prefix(local) - local;
  for (int item = begin; item < end; ++item) {
    const GradientSum hist_bin = bin_of(item);
    through = through + hist_bin;
    visit(item, hist_bin, through);
  }
  return from_thread(through, kWarp - 1);
}

// Returns `total` plus the values of the threads before this one, and adds the whole block's to `total`.
template <class Value, class Integer>
__device__ Integer block_prefix(Value value, Integer& total) {
  __shared__ Integer warp_totals[kWarp];
  const Integer through = warp_prefix<Integer>(value);
  if (threadIdx.x % kWarp == kWarp - 1) warp_totals[threadIdx.x / kWarp] = through;
  __syncthreads();
  Integer before = total + through - value;
  for (int warp = 0; warp < blockDim.x / kWarp; ++warp) {
    if (warp < threadIdx.x / kWarp) before += warp_totals[warp];
    total += warp_totals[warp];
  }
  __syncthreads();
  return before;
}
