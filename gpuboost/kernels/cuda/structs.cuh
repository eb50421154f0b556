// The layouts of kernels/structs.py and kernels/layouts.py, which say what the fields mean.
#pragma once

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u16 = unsigned short;
using u8 = unsigned char;

constexpr int kBins = 256;
constexpr int kMissingBin = 0, kOtherColumnsBin = 1, kFirstCategoryBin = 2;
constexpr int kValuesPerColumn = kBins - kFirstCategoryBin;
constexpr int kColumnsPerCode = 4;
constexpr int kMaskWords = 8;
constexpr int kColumnBits = 16;
constexpr u64 kColumnMask = (1 << kColumnBits) - 1;
constexpr int kMissingLeft = 1, kCategorical = 2, kBuildsRight = 4;
constexpr int kBuilt = -1, kNoColumn = -1;

struct alignas(16) GradientSum {
  i64 gradient, hessian;
};
__device__ inline GradientSum operator+(GradientSum a, GradientSum b) {
  return {a.gradient + b.gradient, a.hessian + b.hessian};
}
__device__ inline GradientSum operator-(GradientSum a, GradientSum b) {
  return {a.gradient - b.gradient, a.hessian - b.hessian};
}

struct Node {
  GradientSum sum;
  float gain, value, cover, lower_bound, upper_bound;
  int parent;
  i64 parent_slot;
};

struct alignas(8) SplitCondition {
  int left;
  u16 column;
  u8 bin, flags;
};

struct alignas(16) Mask {
  u32 words[kMaskWords];
};

struct Candidate {
  GradientSum left;
  double gain;
  int bin, flags;
  Mask mask;
};
static_assert(sizeof(Node) == 48 && sizeof(SplitCondition) == 8 && sizeof(Candidate) == 64);

struct Tree {
  Node* nodes;
  SplitCondition* conditions;
  u32* masks;
  int* level_starts;
  i64 mask_words;

  __device__ u32* mask(int node) const { return masks + node * mask_words; }
  __device__ int level_size(int depth) const { return level_starts[depth + 1] - level_starts[depth]; }
};

struct Level {
  i64 depth, first_pair, pairs, first_column, end_column, first_bin, total_bins, builds_both, keep_histograms;

  __device__ bool has_column(int column) const {
    return column >= (int)first_column && column < (int)end_column;
  }
  __device__ int in_batch(int in_level) const { return in_level - 2 * (int)first_pair; }
  __device__ bool is_built(const Node& node) const { return builds_both || node.parent_slot == kBuilt; }
  __device__ int built_slot(int in_level) const { return builds_both ? in_batch(in_level) : in_level / 2; }
  // Where the next level finds it.
  __device__ i64 slot_of(const Node& node, int in_level) const {
    return keep_histograms ? built_slot(in_level) + (is_built(node) ? 0 : pairs) : 0;
  }
  // To be indexed by the bins of all columns.
  __device__ GradientSum* histogram(GradientSum* histograms, i64 slot) const {
    return histograms + slot * total_bins - first_bin;
  }
};

struct SplitBuffers {
  GradientSum* histograms;
  GradientSum* parents;
  Candidate* candidates;
  Candidate* best_splits;
  u64* best_split_keys;
  const double* units;
  const double* eta;
  const double* noise;

  __device__ Candidate* candidate(const Level& level, int in_level, int column) const {
    return candidates + level.in_batch(in_level) * (level.end_column - level.first_column) + column -
           level.first_column;
  }
};

struct AllowedFeatures {
  const signed char* directions;
  const int* categories;
  const int* categorical_columns;
  const u8* in_tree;
  const u8* in_node;
  i64 node_step;

  __device__ bool allows(int feature, int in_level) const { return in_node[in_level * node_step + feature]; }
};

struct SplitParams {
  double reg_lambda, reg_alpha, gamma, min_child_weight, max_delta_step, max_leaf_value;
  i64 is_bounded, max_cat_threshold, max_cat_to_onehot, max_plain_categories, min_child_samples, count_bits;
};

struct BinColumnTables {
  i64 count;
  const int* feature;
  const int* first_category;
  const float* cuts;
  const int* first_bin;
  const int* many_bin_columns;
  i64 many_bin_count, few_bin_count;

  __device__ int bin_count(int column) const { return first_bin[column + 1] - first_bin[column]; }
};

// Bins as [feature group][row][column of the group]. Groups of one column are a column-major matrix.
// Only a lone feature group's width may fall short of 1 << width_log2.
struct FeatureGroups {
  u8* data;
  i64 rows, width, width_log2;

  __device__ bool has(u32 column) const { return (column & ((1 << width_log2) - 1)) < (u32)width; }
  __device__ u8& at(u32 row, u32 column) const {
    const u32 local = column & ((1 << width_log2) - 1);
    return data[(u64)(column - local) * (u32)rows + ((u64)row * (u32)width + local)];
  }
  __device__ int load(u32 row, u32 column) const { return __ldg(&at(row, column)); }
};

struct ColumnPacking {
  int* sources;  // Null if every byte is the column of its own number.
  i64 capacity, per_byte, radix, is_merged;
};

// A node's part of a page's row list. Only a built node's rows are written there.
struct Segment {
  int start, rows;
};

// A built node's rows start at `start` in the list, and end at `end` when the level's are counted in turn.
struct Span {
  int start, end;
};

// Whether partitioning sorts each block's rows by parent, on a level of that many parents. With fewer, a
// warp's rows go to few places in the list anyway. The upper limit gives each parent a thread.
constexpr int kMinNodesToSort = 8, kMaxNodesToSort = 256;
__device__ inline bool sorts_rows(int parents) {
  return parents >= kMinNodesToSort && parents <= kMaxNodesToSort;
}

struct RowPartitioner {
  // Each row's node, as [byte of its number][row]. At a depth, numbers are below 2^(depth + 1), and only
  // the bytes for those are valid. The others are left from an earlier tree.
  u8* positions;
  i64 rows, max_position_bytes;
  int* listed_rows;
  // Null, or a copy of the listed rows' gradients on the levels that sort. There a node's rows lie so far
  // apart that each pair would take a 64-byte fetch, while a block that partitions reads neighbouring ones.
  float2* listed_gradients;
  Segment* segments;  // By node.
  Span* spans;        // The root's, then one for each built node of a level.
  u8* sampled;        // By row; null if all are.
  int* counts;
  i64 count_capacity;

  __device__ int position_bytes(int depth) const { return min(depth / 8 + 1, (int)max_position_bytes); }
  __device__ u8* position_byte(int byte) const { return positions + byte * rows; }

  // How many rows have been listed for one of a level's `width` nodes; 0 between levels. The counts lie far
  // apart, since the L2 cache does atomics on neighbouring words one after another.
  __device__ int& listed_count(u32 in_level, u32 width) const {
    return counts[in_level * ((u32)count_capacity / width)];
  }
};
