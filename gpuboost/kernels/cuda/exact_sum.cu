// Exact sums of floats, and the fixed point that they choose. kernels/exact_sum.py explains both.
#include "scan.cuh"

constexpr int kLimbs = 64, kLimbBits = 27, kLowestUnitExponent = -150;
constexpr int kMaxGradientBits = 30, kTypicalBits = 19, kWideBits = 60, kMaxShift = 120;
constexpr int kThreads = 256;

// `values` is [blockIdx.y][count / columns][columns]. With two columns, a thread only ever meets one.
// Each thread of a warp has its own bank, and a value goes there in two short halves, so a block can
// take 2^20 values without overflow.
extern "C" __global__ void __launch_bounds__(kThreads)
    add_exactly(const float* values, i64 count, i64 columns, i64 absolute, u64* limbs) {
  constexpr int kLowBits = 14, kInFlight = 8;
  __shared__ int halves[kLimbs][2][kWarp];
  for (int i = threadIdx.x; i < kLimbs * 2 * kWarp; i += kThreads) (&halves[0][0][0])[i] = 0;
  __syncthreads();

  values += blockIdx.y * count;
  for (i64 first = (i64)blockIdx.x * kThreads * kInFlight + threadIdx.x; first < count;
       first += (i64)gridDim.x * kThreads * kInFlight) {
    int loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      loaded[i] = first + i * kThreads < count ? __float_as_int(values[first + i * kThreads]) : 0;
    }
#pragma unroll
    for (int bits : loaded) {
      const int stored = bits >> 23 & 255, exponent = max(stored, 1), limb = exponent / 4;
      const int units = ((bits & 0x7fffff) | (stored ? 0x800000 : 0)) << exponent % 4;
      const int sign = bits < 0 && !absolute && limb < kLimbs - 1 ? -1 : 1;
      atomicAdd(&halves[limb][0][threadIdx.x % kWarp], sign * (units & ((1 << kLowBits) - 1)));
      atomicAdd(&halves[limb][1][threadIdx.x % kWarp], sign * (units >> kLowBits));
    }
  }
  __syncthreads();

  if (threadIdx.x >= kLimbs * columns) return;
  const int limb = threadIdx.x / columns;
  i64 sum = 0;
  for (int step = 0; step < kWarp; step += columns) {
    const int bank = (threadIdx.x + step) % kWarp;
    sum += halves[limb][0][bank] + (i64)halves[limb][1][bank] * (1 << kLowBits);
  }
  if (sum) atomicAdd(limbs + (blockIdx.y * columns + threadIdx.x % columns) * kLimbs + limb, (u64)sum);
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
