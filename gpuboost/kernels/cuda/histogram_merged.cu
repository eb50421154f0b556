// Builds the histograms of merged columns, which kernels/layouts.py explains.
#include "histogram.cuh"

constexpr int kCodes = kColumnsPerCode * kBins;

// int32 [code][gradient, hessian][16 merged columns].
//
// A thread has eight codes of a row. Half of a warp adds its hessians first, and the threads of a half that
// have the same columns each take them in another order: so 32 threads always touch 32 banks.
struct MergedHistogram : SharedLines<kCodes> {
  using RunOfBins = Run<4>;
  static constexpr int kHessianBank = kBanks / 2, kRunCodes = 8;
  int start_bank;  // Step `i` takes bank `start_bank ^ i`, and then its counterpart.

  __device__ MergedHistogram(int* words) : SharedLines{words} {
    const int thread = threadIdx.x % kWarp;
    start_bank = (thread & kHessianBank) + thread % 2 * kRunCodes + thread / 2 % kRunCodes;
  }

  // How many cuts of its merged column come before a column's own. `byte` is either of the code's.
  __device__ static int cuts_before(const Target& target, int byte, int column) {
    return (column - target.packing.sources[target.stored_column(byte) / 2 * kColumnsPerCode]) *
           kValuesPerColumn;
  }

  // Sets `has_carried` if it may have carried into the target.
  __device__ void add(RunOfBins run, const Addend& addend, const Target& target, int& has_carried) const {
    run.reorder(start_bank / 2);
    const bool is_swapped = start_bank & kHessianBank;
    const int2 values =
        is_swapped ? int2{addend.hessian, addend.gradient} : int2{addend.gradient, addend.hessian};
#pragma unroll
    for (int step = 0; step < kRunCodes; step += 2) {
      int codes[2];
      int2 before[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        codes[i] = run.words[step / 2] >> 16 * ((start_bank ^ i) & 1) & 0xffff;
        const int place = codes[i] * kBanks + (start_bank ^ (step + i));
        const int2 found{atomicAdd(words + place, values.x),
                         atomicAdd(words + (place ^ kHessianBank), values.y)};
        before[i] = is_swapped ? int2{found.y, found.x} : found;
      }
      if (__builtin_expect(!addend.may_wrap(before), true)) continue;
      has_carried = true;
#pragma unroll 1
      for (int i = 0; i < 2; ++i)
        carry_out(start_bank ^ (step + i), i ? codes[1] : codes[0], i ? before[1] : before[0], addend,
                  target);
    }
  }

  __device__ static void carry_out(int bank, int code, int2 before, const Addend& addend,
                                   const Target& target) {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const int byte = 2 * (bank % kHessianBank) + half;
      target.each_column_of(byte, [&](int column, int) {
        const int last = target.bin_columns.bin_count(column) - 1;
        const int bin = code ? min(max(code - cuts_before(target, byte, column), 1), last) : kMissingBin;
        GradientSum* hist_bin = target.histogram + target.bin_columns.first_bin[column] + bin;
        carry(before.x, addend.gradient, &hist_bin->gradient, target.shift);
        carry(before.y, addend.hessian, &hist_bin->hessian, target.shift);
      });
    }
  }

  // Adds to the target, or replaces it. A column's first and last bins of values take all codes beyond them.
  __device__ void flush(const Target& target, const AllowedFeatures& features, bool replaces) const {
    const int thread = threadIdx.x % kWarp;
    swizzle();
    target.each_column(features, [&](int byte, int column, int, i64* sums, int count) {
      const int bank = byte / 2 + thread % 2 * kHessianBank;
      const int offset = cuts_before(target, byte, column), last = count / 2 - 1;
      const i64 below = sum_of_codes(bank, 1, offset + 1),
                above = sum_of_codes(bank, offset + last + 1, kCodes);
      for (int line = thread; line < count; line += kWarp) {
        const int bin = line / 2;
        const i64 sum =
            swizzled(bin ? offset + bin : 0, bank) + (bin == 1 ? below : 0) + (bin == last ? above : 0);
        if (replaces) sums[line] = sum;
        if (!replaces) target.add(sums + line, sum);
      }
    });
  }

  // For a whole warp, whose even threads have one bank and whose odd threads another.
  __device__ i64 sum_of_codes(int bank, int begin, int end) const {
    i64 sum = 0;
#pragma unroll 4
    for (int code = begin + threadIdx.x % kWarp / 2; code < end; code += kWarp / 2)
      sum += swizzled(code, bank);
    for (int distance = 2; distance < kWarp; distance *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    return sum;
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    build_merged_histograms(FeatureGroups groups, ColumnPacking packing, const float2* gradients,
                            RowPartitioner partitioner, Tree tree, Level level, BinColumnTables bin_columns,
                            AllowedFeatures features, SplitBuffers buffers, OutputStrides strides, i64 width,
                            i64 replaces) {
  build<MergedHistogram>(groups, packing, strides.own(gradients), partitioner, tree, level, bin_columns,
                         features, strides.own(buffers), width, replaces);
}
