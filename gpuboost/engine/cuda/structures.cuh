// The layouts of engine/structures.py and data/lanes.py, which say what the fields mean.
#pragma once

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u16 = unsigned short;
using u8 = unsigned char;

constexpr int kBins = 256;
constexpr int kMissingBin = 0;
constexpr int kFirstCategoryBin = 2;
constexpr int kMaskWords = 8;
constexpr int kLaneBits = 16;
constexpr u64 kLaneMask = (1 << kLaneBits) - 1;
constexpr int kMissingLeft = 1, kCategorical = 2, kBuildsRight = 4;

struct alignas(16) Sum {
  i64 gradient, hessian;
};
__device__ inline Sum operator+(Sum a, Sum b) { return {a.gradient + b.gradient, a.hessian + b.hessian}; }
__device__ inline Sum operator-(Sum a, Sum b) { return {a.gradient - b.gradient, a.hessian - b.hessian}; }

struct Node {
  Sum sum;
  float gain, value, cover;
  int slot;
};

struct alignas(8) Rule {
  int left;
  u16 lane;
  u8 bin, flags;
};

struct alignas(16) Mask {
  u32 words[kMaskWords];
};

struct Candidate {
  Sum left;
  double gain;
  int bin, flags;
  Mask mask;
};
static_assert(sizeof(Node) == 32 && sizeof(Rule) == 8 && sizeof(Candidate) == 64);

struct Tree {
  Node* nodes;
  Rule* rules;
  Mask* masks;
  int* level_starts;

  __device__ int level_size(int depth) const { return level_starts[depth + 1] - level_starts[depth]; }
};

struct Level {
  i64 depth, pairs, first_slot, next_pairs, next_first_slot;
};

struct Search {
  Sum* histograms;
  Candidate* candidates;
  u64* best_ranks;
  const double* units;
};

struct SplitParams {
  double eta, reg_lambda, reg_alpha, gamma, min_child_weight;
  i64 max_cat_threshold;
};

struct Lanes {
  i64 count;
  const int* feature;
  const int* first_category;
  const float* cuts;
  const int* first_cell;

  __device__ int cells(int lane) const { return first_cell[lane + 1] - first_cell[lane]; }
  __device__ Sum* histogram(Sum* histograms, i64 slot) const { return histograms + slot * first_cell[count]; }
};

// Bins as [tile][row][lane of the tile]. A tile of 32 lanes is one memory sector a row; tiles of one
// lane are columns.
struct Tiles {
  u8* data;
  i64 rows, width_log2;

  __device__ u8& at(u32 row, u32 lane) const {
    const u32 width = 1 << width_log2;
    return data[(u64)(lane & -width) * (u32)rows + ((u64)row * width + (lane & (width - 1)))];
  }
};

// A node's share of a page's row list. Only a built node's rows are written there.
struct Segment {
  int start, rows, listed;
};

// A built node's rows start at `start` in the list, and end at `end` when the level's are counted in turn.
struct Span {
  int start, end;
};

struct Routes {
  void* positions;  // Each row's node.
  int* listed_rows;
  Segment* segments;  // By node.
  Span* spans;        // By slot.
};
