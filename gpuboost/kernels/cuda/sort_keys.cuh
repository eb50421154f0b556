// The keys of data/sort_keys.py, which sort as their values do.
#pragma once

constexpr int kMissingKey = 0x7FFFFFFF;

__device__ inline int order_key(float value) {
  constexpr int kInfinity = 0x7F800000, kSmallestNormal = 0x00800000;
  const int bits = __float_as_int(value), magnitude = bits & kMissingKey;
  if (magnitude > kInfinity) return kMissingKey;
  const int key = magnitude < kSmallestNormal ? 0 : min(magnitude, kInfinity - 1);
  return bits < 0 ? -key : key;
}
