// Keeps 32-bit sums in shared memory exact.
#pragma once
#include "structs.cuh"

// What wrapped around when `value` was added to `before` goes straight to the 64-bit sum.
__device__ inline void carry(int before, int value, i64* sum, int shift = 0) {
  const int after = (u32)before + (u32)value;
  if (((before ^ after) & (value ^ after)) < 0)
    atomicAdd((u64*)sum, (u64)(value > 0 ? 1ll << 32 : -(1ll << 32)) << shift);
}
