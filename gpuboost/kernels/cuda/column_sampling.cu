// Narrows the features that a node may split on.
#include "math.cuh"
#include "random.cuh"

constexpr int kFeatureBits = 16, kKeyBits = 48;

// A block for each row of `kept`. Features get random keys, all different, and bisection finds a bound that
// has just `count` below it. With `weights`, a key is an exponential waiting time at the feature's rate,
// whose bits as a float sort as it does.
extern "C" __global__ void sample_features(const u8* offered, i64 features, i64 count, RandomStream random,
                                           u8* kept, const double* weights) {
  const u64 stream = random.stream(blockIdx.x);
  const auto key_of = [&](int feature) {
    u64 draw = random_bits(stream, feature) >> 32;
    if (weights) draw = __float_as_uint(float(-portable_log((draw + 0.5) / 4294967296.0) / weights[feature]));
    return draw << kFeatureBits | feature;
  };
  const auto is_below = [&](int feature, u64 bound) {
    return feature < features && offered[feature] && key_of(feature) < bound;
  };
  u64 low = 0, high = 1ull << kKeyBits, bound = 0;
  for (int below = -1; below != count && high - low > 1;) {
    bound = (low + high) / 2;
    below = 0;
    for (int first = 0; first < features; first += blockDim.x)
      below += __syncthreads_count(is_below(first + threadIdx.x, bound));
    (below < count ? low : high) = bound;
  }
  for (int feature = threadIdx.x; feature < features; feature += blockDim.x)
    kept[blockIdx.x * features + feature] = is_below(feature, bound);
}

// A block for each node, a thread for each feature.
extern "C" __global__ void forbid_interactions(Tree tree, i64 depth, BinColumnTables bin_columns,
                                               const u8* groups, i64 group_count, i64 features, u8* allowed) {
  if (blockIdx.x >= tree.level_size(depth)) return;
  const auto is_anywhere_above = [&](auto holds_for) {
    for (int node = tree.level_starts[depth] + blockIdx.x; node;) {
      node = tree.nodes[node].parent;
      if (holds_for(bin_columns.feature[tree.conditions[node].column])) return true;
    }
    return false;
  };
  for (int feature = threadIdx.x; feature < features; feature += blockDim.x) {
    bool is_reachable = is_anywhere_above([&](int used) { return used == feature; });
    for (i64 group = 0; group < group_count && !is_reachable; ++group) {
      const u8* members = groups + group * features;
      is_reachable = members[feature] && !is_anywhere_above([&](int used) { return !members[used]; });
    }
    allowed[blockIdx.x * features + feature] &= is_reachable;
  }
}
