// Finds the best set of a feature's categories, among those of all its columns.
//
// The categories that occur are ordered by their leaf weight. Those that go right are the first few from
// either end, or with one-hot splits any single one. A choice is twice its place from that end, counted
// from 1, plus 1 for the far end.
#include "gain.cuh"

constexpr int kThreads = 256;
constexpr int kBatch = 256, kCapacity = 1024;
constexpr i64 kLastKey = 0x7fffffffffffffff, kFirstKey = ~kLastKey;

struct Categories {
  NodeHistogram hist;
  int count;  // Of bins.
  SplitEvaluator evaluator;

  // The weight above the bin's number. Inverted, it counts from the far end.
  __device__ bool key_of(int hist_bin, bool is_far, i64& key) const {
    const GradientSum sum =
        hist_bin < count && hist_bin % kBins >= kFirstCategoryBin ? hist[hist_bin] : GradientSum{};
    if (!sum.hessian) return false;
    const int bits = __float_as_int(evaluator.free_weight(sum));
    key = ((i64)(bits < 0 ? -(bits & 0x7fffffff) : bits) * (1ll << 32) + hist_bin) ^ -(i64)is_far;
    return true;
  }

  __device__ GradientSum at(i64 key, bool is_far) const { return hist[(int)(key ^ -(i64)is_far)]; }
};

// Bitonic. All threads must have finished writing `keys`.
__device__ void sort(i64* keys, int count) {
  const int padded = count > 1 ? 2 << (31 - __clz(count - 1)) : count;
  for (int i = count + threadIdx.x; i < padded; i += kThreads) keys[i] = kLastKey;
  __syncthreads();
  for (int run = 2; run <= padded; run *= 2) {
    for (int distance = run / 2; distance; distance /= 2) {
      for (int pair = threadIdx.x; pair < padded / 2; pair += kThreads) {
        const int low = 2 * pair - (pair & (distance - 1));
        const i64 a = keys[low], b = keys[low + distance];
        if ((a > b) == !(low & run)) keys[low] = b, keys[low + distance] = a;
      }
      __syncthreads();
    }
  }
}

// Leaves the lowest keys above `floor` in order, `wanted` of them at most, and returns how many. Sorting only
// when the buffer is full, and dropping from then on whatever cannot get in, spares a sort of all.
__device__ int next_keys(const Categories& categories, bool is_far, i64 floor, int wanted, i64* keys) {
  __shared__ int filled;
  if (threadIdx.x == 0) filled = 0;
  __syncthreads();
  i64 ceiling = kLastKey;
  int held = 0;
  for (int first = 0; first < categories.count; first += kThreads) {
    i64 key;
    const bool joins = categories.key_of(first + threadIdx.x, is_far, key) && key > floor && key < ceiling;
    if (joins) keys[atomicAdd(&filled, 1)] = key;
    held += __syncthreads_count(joins);
    if (held + kThreads <= kCapacity) continue;
    if (threadIdx.x == 0) filled = wanted;
    sort(keys, held);
    ceiling = keys[wanted - 1];
    held = wanted;
  }
  sort(keys, held);
  return min(held, wanted);
}

// The keys that go right.
struct Chosen {
  i64 first, last;
  bool is_far;
};

// A block for each node and feature. All its threads gather and sort; the first warp scores.
extern "C" __global__ void __launch_bounds__(kThreads)
    evaluate_categorical_splits(Tree tree, Level level, BinColumnTables bin_columns, AllowedFeatures features,
                                SplitBuffers buffers, SplitParams params) {
  __shared__ i64 keys[kCapacity];
  __shared__ Chosen chosen;
  const int in_level = 2 * level.first_pair + blockIdx.x, column = features.categorical_columns[blockIdx.y],
            feature = bin_columns.feature[column];
  if (in_level >= tree.level_size(level.depth) || !level.has_column(column) || !features.in_tree[feature])
    return;
  const Node node = tree.nodes[tree.level_starts[level.depth] + in_level];
  const int all = features.categories[feature],
            feature_columns = (all + kValuesPerColumn - 1) / kValuesPerColumn;
  const Categories categories{NodeHistogram(node, in_level, column, level, bin_columns, buffers),
                              bin_columns.first_bin[column + feature_columns] - bin_columns.first_bin[column],
                              SplitEvaluator(node, params, buffers.units)};
  const NodeHistogram& hist = categories.hist;
  for (int hist_bin = threadIdx.x; hist.kept && hist_bin < categories.count; hist_bin += kThreads)
    hist.kept[hist_bin] = hist[hist_bin];
  if (!features.allows(feature, in_level)) return;

  const bool is_one_hot = all < params.max_cat_to_onehot;
  const int max_categories = is_one_hot ? all : min((i64)all, params.max_cat_threshold);
  const GradientSum missing = hist[kMissingBin];
  if (threadIdx.x == 0) chosen = {kLastKey, kFirstKey, false};
  int present = 0;  // Only counted if sets pay for what they gain by chance.
  for (int part = 0; all > params.max_plain_categories && part < feature_columns; ++part) {
    i64 key;
    present += __syncthreads_count(categories.key_of(part * kBins + threadIdx.x, false, key));
  }
  const double noise = present ? *buffers.noise : 0;
  BestSplit best;
  for (int is_far = 0; is_far < (is_one_hot ? 1 : 2); ++is_far) {
    GradientSum rest = node.sum;
    i64 floor = kFirstKey;
    for (int done = 0; done < max_categories; done += kBatch) {
      const int found = next_keys(categories, is_far, floor, min(kBatch, max_categories - done), keys);
      if (threadIdx.x < kWarp) {
        BestSplit local;
        const GradientSum batch = scan(
            found, [&](int index) { return categories.at(keys[index], is_far); },
            [&](int index, GradientSum hist_bin, GradientSum through) {
              const GradientSum left = is_one_hot ? node.sum - hist_bin : rest - through;
              const int taken = done + index + 1;
              BestSplit one;
              one.consider_both_ways(categories.evaluator, left, missing, node.sum, 2 * taken + is_far);
              if (noise) one.score -= noise * chance_gain(taken, present);
              if (one.beats(local)) local = one;
            });
        rest = rest - batch;
        local = local.of_warp();
        if (threadIdx.x == 0 && local.beats(best)) {
          const i64 last = keys[local.order / 4 - 1 - done];
          best = local;
          chosen = {is_one_hot ? last : kFirstKey, last, is_far != 0};
        }
      }
      if (found < kBatch) break;
      floor = keys[kBatch - 1];
    }
  }
  if (threadIdx.x == 0) {
    const u64 split_key = write_candidate(best, categories.evaluator, node.sum, missing.hessian, 0,
                                          kCategorical, in_level, column, level, buffers);
    offer_split(split_key, in_level, buffers);
  }
  __syncthreads();

  static_assert(kThreads == kBins);
  for (int part = 0; part < feature_columns; ++part) {
    i64 key;
    const bool goes_right = categories.key_of(part * kBins + threadIdx.x, chosen.is_far, key) &&
                            key >= chosen.first && key <= chosen.last;
    const u32 word = __ballot_sync(kWholeWarp, goes_right);
    if (threadIdx.x % kWarp == 0)
      buffers.candidate(level, in_level, column)[part].mask.words[threadIdx.x / kWarp] = word;
  }
}
