// Exact sums of floats, and the fixed point that they choose. kernels/exact_sum.py explains both.
#include "exact_sum.cuh"

constexpr int kLimbBits = 27, kLowestUnitExponent = -150;
constexpr int kMaxGradientBits = 30, kTypicalBits = 19, kWideBits = 60, kMaxShift = 120;

// `values` is [blockIdx.y][count / columns][columns]. With two columns, a thread only ever meets one.
extern "C" __global__ void __launch_bounds__(kThreads)
    add_exactly(const float* values, i64 count, i64 columns, i64 absolute, u64* limbs) {
  constexpr int kInFlight = 8;
  __shared__ SharedLimbs shared;
  shared.clear();
  values += blockIdx.y * count;
  for (i64 first = (i64)blockIdx.x * kThreads * kInFlight + threadIdx.x; first < count;
       first += (i64)gridDim.x * kThreads * kInFlight) {
    float loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      loaded[i] = first + i * kThreads < count ? values[first + i * kThreads] : 0;
#pragma unroll
    for (float value : loaded) shared.add(value, threadIdx.x % kWarp, absolute);
  }
  shared.flush(columns, limbs + blockIdx.y * columns * kLimbs);
}

__device__ int exponent_above(double value) {
  int exponent;
  frexp(value, &exponent);
  return exponent;
}

// A block for each sum, a thread for each limb.
extern "C" __global__ void choose_units(i64* magnitudes, i64 total_rows, double* units, i64 is_wide) {
  __shared__ double parts[kLimbs];
  parts[threadIdx.x] = ldexp((double)magnitudes[blockIdx.x * kLimbs + threadIdx.x],
                             4 * (int)threadIdx.x + kLowestUnitExponent);
  magnitudes[blockIdx.x * kLimbs + threadIdx.x] = 0;
  __syncthreads();
  if (threadIdx.x) return;

  double total = 0;
  int top = 0;
  for (int limb = 0; limb < kLimbs; ++limb) {
    total += parts[limb];
    if (parts[limb] > 0) top = limb;
  }
  const int largest = min(exponent_above(parts[top]), 4 * top + kLowestUnitExponent + kLimbBits);
  const int narrow = min(kMaxGradientBits - largest, kTypicalBits - exponent_above(total / total_rows));
  const int shift = is_wide ? kWideBits - exponent_above(total) : narrow;
  const double not_a_number = __longlong_as_double(-1);
  units[blockIdx.x] = top == kLimbs - 1 ? not_a_number : ldexp(1.0, -min(shift, kMaxShift));
}
