// Packs what ranks send each other while they grow a tree. kernels/message_structs.py explains the layouts.
#include "scan.cuh"

constexpr int kNotSent = -1, kPlacingThreads = 1024;

struct BinFormat {
  i64 hessian_step, multiplier_shift, multiplier_bits, gradient_shift, low_bits, high_bits, bins_per_word;

  __device__ i64 groups(i64 bins) const { return (bins + bins_per_word - 1) / bins_per_word; }
  __device__ i64 words(i64 bins) const { return bins + (high_bits ? groups(bins) : 0); }
};

struct SentBins {
  i64 shards, own_shard, capacity, padding;
  const int* first_bins;
  int *bins, *places, *lengths;
  u8* is_owned;

  __device__ int bin_count(int feature) const { return first_bins[feature + 1] - first_bins[feature]; }
};

__device__ inline i64 lowest_bits(i64 value, i64 count) { return value & ((1ull << count) - 1); }

// One block. `needed` is [levels][features]. A feature's place is read and written by one thread only.
extern "C" __global__ void __launch_bounds__(kPlacingThreads)
    place_features(const u8* needed, i64 levels, i64 features, SentBins sent) {
  for (int feature = threadIdx.x; feature < features; feature += blockDim.x) sent.places[feature] = kNotSent;
  int end = 0;
  for (int level = levels - 1; level >= 0; --level) {
    const auto bins_to_place = [&](int feature) {
      const bool is_due =
          feature < features && needed[level * features + feature] && sent.places[feature] == kNotSent;
      return is_due ? sent.bin_count(feature) : 0;
    };
    int total = 0, placed = 0;
    for (int first = 0; first < features; first += blockDim.x)
      block_prefix(bins_to_place(first + threadIdx.x), total);
    const int run = (total + sent.shards - 1) / sent.shards;
    for (int first = 0; first < features; first += blockDim.x) {
      const int feature = first + threadIdx.x, count = bins_to_place(feature);
      const int before = block_prefix(count, placed);
      if (count) sent.places[feature] = before / run * sent.capacity + end + before % run;
    }
    if (total) end += run + sent.padding;
    if (threadIdx.x == 0) sent.lengths[level] = end;
  }
}

// A block for each feature. The lists start as kNotSent.
extern "C" __global__ void list_sent_bins(SentBins sent) {
  const int feature = blockIdx.x, place = sent.places[feature];
  if (threadIdx.x == 0) sent.is_owned[feature] = place != kNotSent && place / sent.capacity == sent.own_shard;
  if (place == kNotSent) return;
  for (int offset = threadIdx.x; offset < sent.bin_count(feature); offset += blockDim.x)
    sent.bins[place + offset] = sent.first_bins[feature] + offset;
}

// blockIdx.x is the slot and then the shard. A thread packs the bins that share a word.
extern "C" __global__ void pack_histograms(const GradientSum* histograms, i64 slots, i64 total_bins,
                                           SentBins sent, i64 length, BinFormat form, i64* message) {
  const GradientSum* histogram = histograms + blockIdx.x % slots * total_bins;
  const int* listed = sent.bins + blockIdx.x / slots * sent.capacity;
  i64* words = message + blockIdx.x * form.words(length);
  const i64 groups = form.groups(length);
  for (i64 group = blockIdx.y * blockDim.x + threadIdx.x; group < groups; group += gridDim.y * blockDim.x) {
    i64 shared = 0;
    for (i64 index = group, shift = 0; index < length; index += groups, shift += form.high_bits) {
      const GradientSum sum = listed[index] == kNotSent ? GradientSum{} : histogram[listed[index]];
      const i64 multiplier = lowest_bits(sum.hessian >> form.multiplier_shift, form.multiplier_bits);
      words[index] = (u64)sum.gradient << form.gradient_shift | lowest_bits(multiplier, form.low_bits);
      shared |= multiplier >> form.low_bits << shift;
    }
    if (form.high_bits) words[length + group] = shared;
  }
}

// blockIdx.x is the slot. Otherwise as above.
extern "C" __global__ void unpack_histograms(const i64* shard, SentBins sent, i64 length, BinFormat form,
                                             GradientSum* histograms, i64 total_bins) {
  GradientSum* histogram = histograms + blockIdx.x * total_bins;
  const int* listed = sent.bins + sent.own_shard * sent.capacity;
  const i64* words = shard + blockIdx.x * form.words(length);
  const i64 groups = form.groups(length);
  for (i64 group = blockIdx.y * blockDim.x + threadIdx.x; group < groups; group += gridDim.y * blockDim.x) {
    i64 shared = form.high_bits ? words[length + group] : 0;
    for (i64 index = group; index < length; index += groups, shared >>= form.high_bits) {
      if (listed[index] == kNotSent) continue;
      const i64 word = words[index], high = lowest_bits(shared, form.high_bits);
      const i64 multiplier = lowest_bits(word, form.gradient_shift) + (high << form.low_bits);
      histogram[listed[index]] = {word >> form.gradient_shift, multiplier * form.hessian_step};
    }
  }
}

// A thread for each node. Each rank sends the keys of all nodes' splits, and then the splits, of `words`
// each.
extern "C" __global__ void pick_best_splits(const i64* gathered, i64 count, i64 nodes, i64 words,
                                            i64* best_split_keys, i64* best_splits) {
  const int node = blockIdx.x * blockDim.x + threadIdx.x;
  if (node >= nodes) return;
  const i64* best = gathered;
  for (int i = 1; i < count; ++i) {
    const i64* of_rank = gathered + i * nodes * (1 + words);
    if (of_rank[node] > best[node]) best = of_rank;
  }
  best_split_keys[node] = best[node];
  for (int i = 0; i < words; ++i) best_splits[node * words + i] = best[nodes + node * words + i];
}
