// Up to 32 columns of one node's histogram in a block's shared memory.
#pragma once
#include "carry.cuh"
#include "scan.cuh"

#ifndef DIGITS
#define DIGITS 1
#endif
constexpr int kDigits = DIGITS, kDigitBits = 20;

// The digit of a row's pair in fixed point that starts at bit `shift`. Only the highest has a sign.
__device__ inline int2 digit_of(float2 pair, float2 scale, int shift) {
  const float gradient = pair.x * scale.x, hessian = pair.y * scale.y;
  if (kDigits == 1) return {__float2int_rn(gradient), __float2int_ru(hessian)};
  const int mask = shift == (kDigits - 1) * kDigitBits ? -1 : (1 << kDigitBits) - 1;
  return {(int)(__float2ll_rn(gradient) >> shift) & mask, (int)(__float2ll_ru(hessian) >> shift) & mask};
}

// A row's gradient pair in fixed point, and the bins that it would take past 32 bits.
struct Addend {
  int gradient, hessian;
  u32 first_wrapping, wrapping;  // For the gradient: where such bins begin, and how many values they span.
  int min_wrapping_hessian;

  __device__ Addend(int2 pair)
      : gradient(pair.x),
        hessian(pair.y),
        first_wrapping(0x80000000u - max(gradient, 0)),
        wrapping(abs(gradient)),
        min_wrapping_hessian(hessian < 0 ? 0x80000000 : 0x7fffffff - hessian) {}

  // Whether it may have wrapped any of the bins that held these sums.
  template <int kCount>
  __device__ bool may_wrap(const int2 (&before)[kCount]) const {
    u32 nearest = before[0].x - first_wrapping;
    int heaviest = before[0].y;
#pragma unroll
    for (int i = 1; i < kCount; ++i) {
      nearest = min(nearest, before[i].x - first_wrapping);
      heaviest = max(heaviest, before[i].y);
    }
    return (nearest < wrapping) | (heaviest >= min_wrapping_hessian);
  }
};

// The bins of a row that one thread adds, four to a word.
template <int kWords>
struct alignas(4 * kWords) Run {
  u32 words[kWords];

  __device__ static Run load(const u8* bins) {
    static_assert(kWords == 1 || kWords == 4);
    if constexpr (kWords == 1) {
      return {__ldg((const u32*)bins)};
    } else {
      const uint4 loaded = __ldg((const uint4*)bins);
      return {loaded.x, loaded.y, loaded.z, loaded.w};
    }
  }

  // Moves word `i ^ order` to `i`. An index that varies would take the words out of registers.
  __device__ void reorder(int order) {
#pragma unroll
    for (int bit = 1; bit < kWords; bit *= 2) {
      const Run before = *this;
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = order & bit ? before.words[i ^ bit] : before.words[i];
    }
  }
};

// The block's columns of a node's 64-bit histogram in global memory.
struct Target {
  GradientSum* histogram;
  BinColumnTables bin_columns;
  ColumnPacking packing;
  Level level;
  int width;
  int shift = 0;  // Of the digit that is being added.

  // The byte of a row that a bank sums.
  __device__ int stored_column(int bank) const {
    return (packing.sources ? 0 : (int)level.first_column & -width) + blockIdx.y * width +
           (bank & (width - 1));
  }

  // Calls visit(column, its digit's place value in the byte) for each of a bank's columns in this batch.
  template <class Visit>
  __device__ void each_column_of(int bank, Visit visit) const {
    const int stored = stored_column(bank), per_byte = packing.per_byte;
#pragma unroll 1
    for (int member = 0, place_value = 1; member < per_byte; ++member, place_value *= (int)packing.radix) {
      const int column = packing.sources ? packing.sources[stored * per_byte + member] : stored;
      if (level.has_column(column)) visit(column, place_value);
    }
  }

  // Calls visit(bank, column, place value, its sums, how many) for each wanted column. A warp has a bank.
  template <class Visit>
  __device__ void each_column(const AllowedFeatures& features, Visit visit) const {
#pragma unroll 1
    for (int bank = threadIdx.x / kWarp; bank < width; bank += blockDim.x / kWarp) {
      each_column_of(bank, [&](int column, int place_value) {
        const int first = bin_columns.first_bin[column], count = bin_columns.bin_count(column);
        const bool is_wanted = (column == 0) | features.in_tree[bin_columns.feature[column]];
        // `count` is never 0. Testing it makes the compiler load it along with `in_tree`, not afterwards.
        if (is_wanted && count) visit(bank, column, place_value, (i64*)(histogram + first), 2 * count);
      });
    }
  }

  // Adds a digit's sum, unless it is zero. Written in C++, that would take a branch.
  __device__ void add(i64* total, i64 sum) const {
    asm volatile("{.reg .pred p; setp.ne.u64 p, %1, 0; @p red.global.add.u64 [%0], %1;}" ::"l"(
                     __cvta_generic_to_global(total)),
                 "l"((u64)sum << shift));
  }

  __device__ void clear(const AllowedFeatures& features) const {
    each_column(features, [](int, int, int, i64* sums, int count) {
#pragma unroll 1
      for (int bin = threadIdx.x % kWarp; bin < count / 2; bin += kWarp) ((GradientSum*)sums)[bin] = {};
    });
  }
};

// int32 [line][bank], in a block's shared memory.
template <int kLines>
struct SharedLines {
  static constexpr int kBanks = kWarp;
  int* words;

  // A thread moves a quad of four banks at a time, in each of four lines that lie kLineStep apart.
  static constexpr int kQuads = kBanks / 4, kLineStep = 8;
  static_assert(kLines % (4 * kLineStep) == 0);

  // Calls visit(the first of four lines, its quads) for this thread's share of the words.
  template <class Visit>
  __device__ void each_four_lines(Visit visit) const {
#pragma unroll 1
    for (u32 item = threadIdx.x / kQuads; item < kLines / 4; item += blockDim.x / kQuads) {
      const u32 line = item / kLineStep * 4 * kLineStep + item % kLineStep;
      visit(line, (int4*)words + line * kQuads);
    }
  }

  __device__ void clear() const {
    each_four_lines([](u32, int4* quads) {
#pragma unroll
      for (int i = 0; i < 4; ++i) quads[i * kLineStep * kQuads + threadIdx.x % kQuads] = {};
    });
  }

  // Any 32 consecutive lines get 32 different numbers.
  __device__ static u32 swizzle_of(u32 line) { return line % kLineStep * 4 + line / kLineStep % 4; }

  // Global memory takes a column's sums fastest from one warp. So that a warp can read them without
  // conflicts, this moves each word to the bank `bank ^ swizzle_of(line)`.
  __device__ void swizzle() const {
    each_four_lines([](u32 line, int4* quads) {
      const u32 quad = threadIdx.x % kQuads;
      int4 loaded[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) loaded[i] = quads[i * kLineStep * kQuads + quad];
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int banks[]{loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
        quads[i * kLineStep * kQuads + (quad ^ line % kLineStep)] = {banks[i], banks[i ^ 1], banks[i ^ 2],
                                                                     banks[i ^ 3]};
      }
    });
    __syncthreads();
  }

  __device__ const int& swizzled(u32 line, u32 bank) const {
    return words[line * kBanks + (bank ^ swizzle_of(line))];
  }
};

// int32 [bin][gradient, hessian][bank].
//
// Each column takes one shared-memory bank. A thread has a run of banks, and those of a warp that have the
// same run each take it in another order: so 32 threads always touch 32 banks, whatever the data. Fewer than
// 32 columns are repeated across the banks, and take more rows at a time.
template <int kRunWords>
struct SharedHistogram : SharedLines<2 * kBins> {
  using RunOfBins = Run<kRunWords>;
  static constexpr int kRunBanks = sizeof(RunOfBins);
  int start_bank;  // Step `i` takes bank `start_bank ^ i`.

  __device__ SharedHistogram(int* words) : SharedLines{words} {
    constexpr int kRuns = kBanks / kRunBanks;
    start_bank = threadIdx.x % kRuns * kRunBanks + threadIdx.x % kWarp / kRuns;
  }

  // Sets `has_carried` if it may have carried into the target.
  __device__ void add(Run<kRunWords> run, const Addend& addend, const Target& target,
                      int& has_carried) const {
    run.reorder(start_bank / 4);
#pragma unroll
    for (int i = 0; i < kRunWords; ++i) add_four(run.words[i], 4 * i, addend, target, has_carried);
  }

  __device__ void add_four(u32 bins, int first_step, const Addend& addend, const Target& target,
                           int& has_carried) const {
    bins = __byte_perm(bins, 0, 0x3210 ^ (start_bank & 3) * 0x1111);
    const u32 offsets = start_bank * 0x04040404 ^ (first_step * 0x04040404 + 0x0c080400);
    int2 before[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // A bin takes 256 bytes, so an address is just two bytes side by side. 0xc selects zeros.
      u32 address;
      asm("prmt.b32 %0, %1, %2, %3;" : "=r"(address) : "r"(bins), "r"(offsets), "r"(0xcc04 + 0x11 * i));
      int* word = (int*)((char*)words + address);
      before[i] = {atomicAdd(word, addend.gradient), atomicAdd(word + kBanks, addend.hessian)};
    }
    if (__builtin_expect(!addend.may_wrap(before), true)) return;
    has_carried = true;
    int first = start_bank;
    asm volatile("" : "+r"(first));  // Or the compiler prepares for this rare case, in scarce registers.
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {  // Unrolled, this would double the time that the kernel takes to compile.
      const int2 own = i < 2 ? (i ? before[1] : before[0]) : (i == 2 ? before[2] : before[3]);
      if (!addend.may_wrap({own})) continue;
      target.each_column_of(first ^ (first_step + i), [&](int column, int place_value) {
        const int bin = (bins >> 8 * i & 255) / place_value % (u32)target.packing.radix;
        GradientSum* hist_bin = target.histogram + target.bin_columns.first_bin[column] + bin;
        carry(own.x, addend.gradient, &hist_bin->gradient, target.shift);
        carry(own.y, addend.hessian, &hist_bin->hessian, target.shift);
      });
    }
  }

  // Adds to the target, or replaces it.
  __device__ void flush(const Target& target, const AllowedFeatures& features, bool replaces) const {
    constexpr int kInFlight = 8;
    const int thread = threadIdx.x % kWarp;
    swizzle();
    target.each_column(features, [&](int first_bank, int, int place_value, i64* sums, int count) {
      if (target.packing.per_byte > 1) {  // Then a column has at most a line for each thread.
        if (thread >= count) return;
        const i64 sum = marginal_sum(target, first_bank, place_value, thread);
        if (replaces) sums[thread] = sum;
        if (!replaces) target.add(sums + thread, sum);
        return;
      }
#pragma unroll 1
      for (int first = thread; first < count; first += kInFlight * kWarp) {
        // The swizzle repeats every kWarp lines.
        const auto sum_in = [&](int bank, int i) { return (&swizzled(first, bank))[i * kWarp * kBanks]; };
        i64 found[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) found[i] = sum_in(first_bank, i);
#pragma unroll 1
        for (int bank = first_bank + target.width; bank < kBanks; bank += target.width) {
#pragma unroll
          for (int i = 0; i < kInFlight; ++i) found[i] += sum_in(bank, i);
        }
        if (replaces) {
#pragma unroll
          for (int i = 0; i < kInFlight; ++i)
            if (first + i * kWarp < count) (sums + first)[i * kWarp] = found[i];
        } else {  // The lines past a column's last hold zeros.
#pragma unroll
          for (int i = 0; i < kInFlight; ++i) target.add(sums + first + i * kWarp, found[i]);
        }
      }
    });
  }

  // After the swizzle: one line of a packed column, summed over all values of the byte's other digits.
  __device__ i64 marginal_sum(const Target& target, int first_bank, int place_value, int line) const {
    i64 sum = 0;
#pragma unroll 1
    for (int bank = first_bank; bank < kBanks; bank += target.width) {
#pragma unroll 1
      for (int high = line / 2 * place_value; high + place_value <= kBins;
           high += place_value * (int)target.packing.radix) {
        for (int bin = high; bin < high + place_value; ++bin) sum += swizzled(2 * bin + line % 2, bank);
      }
    }
    return sum;
  }
};
