// Moves rows down a tree. Rows are visited in storage order, so all reads are sequential.
// The including file defines `Bins`, and `kPartitionBlocks`: how many blocks of partition_rows are to fit one
// processor, which bounds their registers. A launch takes the rows from `begin` on.
//
// On shallow levels instructions are the limit, not bandwidth, so the common path has no branch for a row.
#pragma once
#include "scan.cuh"

constexpr int kThreads = 256;
constexpr int kRowsPerThread = 8;
constexpr int kSharedNodes = 2048;
constexpr int kBlockRows = kRowsPerThread * kThreads;
static_assert(kMaxNodesToSort <= kThreads);

// A thread's rows lie a block's width apart. Plain ones get faster code: they are all within the page, and no
// feature's categories take several columns.
template <bool kIsPlain>
struct ThreadRows {
  static constexpr bool kMayHaveLongMasks = !kIsPlain;
  int first, end;

  __device__ bool has(int i) const { return kIsPlain || first + i * kThreads < end; }
  // In 64 bits, so that the step from the first becomes a constant in the address.
  __device__ i64 operator[](int i) const { return has(i) ? (i64)first + i * kThreads : 0; }
};

template <class Work>
__device__ void with_thread_rows(int begin, int rows, const Tree& tree, Work work) {
  const int first = begin + (int)blockIdx.x * kBlockRows + (int)threadIdx.x;
  if (blockIdx.x + 1 < gridDim.x && tree.mask_words == kMaskWords)
    work(ThreadRows<true>{first, rows});
  else
    work(ThreadRows<false>{first, rows});
}

// A split condition as its two words, which is how registers hold it.
struct PackedCondition {
  int left;
  u32 rest;

  __device__ u32 column() const { return rest & 0xffff; }
  __device__ u32 bin() const { return __byte_perm(rest, 0, 0x4442); }
  __device__ bool has(int flag) const { return rest & flag << 24; }
};

template <bool kMayHaveLongMasks>
__device__ bool category_goes_right(const Bins& bins, const Tree& tree, int row, int node,
                                    PackedCondition condition, u32 bin) {
  if (bin == kMissingBin) return !condition.has(kMissingLeft);
  // It counts on through all of the feature's columns.
#pragma unroll 1
  for (int part = 1; kMayHaveLongMasks && bin % kBins == kOtherColumnsBin && tree.mask_words > kMaskWords;
       ++part)
    bin = part * kBins + bins.load(row, condition.column() + part);
  const u32* mask = kMayHaveLongMasks ? tree.mask(node) : tree.masks + node * kMaskWords;
  return __ldg(mask + bin / 32) >> bin % 32 & 1;
}

// Finds the side that each row goes to, all loads of a kind at once. In a leaf, or past the page's end,
// `left` is 0.
template <class Rows>
__device__ void evaluate_conditions(const Bins& bins, const Tree& tree, Rows rows,
                                    const u32 (&nodes)[kRowsPerThread],
                                    PackedCondition (&conditions)[kRowsPerThread],
                                    u32 (&sides)[kRowsPerThread]) {
  PackedCondition any{};
  u32 loaded[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const int2 words = rows.has(i) ? __ldg((const int2*)tree.conditions + nodes[i]) : int2{};
    conditions[i] = {words.x, (u32)words.y};
    any.rest |= words.y;
  }
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) loaded[i] = bins.load(rows[i], conditions[i].column());
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i)
    sides[i] =
        loaded[i] >= conditions[i].bin() | (loaded[i] == kMissingBin & !conditions[i].has(kMissingLeft));
  if (!any.has(kCategorical)) return;
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (conditions[i].has(kCategorical))
      sides[i] = category_goes_right<Rows::kMayHaveLongMasks>(bins, tree, rows[i], nodes[i], conditions[i],
                                                              loaded[i]);
  }
}

// Loads the nodes of rows that have been moved down to `depth`.
template <class Rows>
__device__ void load_positions(const RowPartitioner& partitioner, int depth, Rows rows,
                               u32 (&nodes)[kRowsPerThread]) {
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i)
    nodes[i] = depth && rows.has(i) ? partitioner.positions[rows[i]] : 0;
#pragma unroll 1
  for (int byte = 1; byte < partitioner.position_bytes(depth); ++byte) {
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i)
      nodes[i] |= rows.has(i) ? partitioner.position_byte(byte)[rows[i]] << 8 * byte : 0;
  }
}

template <class Rows>
__device__ void store_positions(const RowPartitioner& partitioner, int depth, Rows rows,
                                const u32 (&nodes)[kRowsPerThread]) {
#pragma unroll 1
  for (int byte = 0; byte < partitioner.position_bytes(depth); ++byte) {
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      if (rows.has(i)) partitioner.position_byte(byte)[rows[i]] = nodes[i] >> 8 * byte;
    }
  }
}

// A block's rows in the order of their parents, in shared memory. From there, neighbouring threads write
// neighbouring places of the list, which takes a fraction of the memory transactions.
struct SortedRows {
  u32 rows[kBlockRows];          // Each is its parent times kBlockRows, plus its number in the block.
  u32 to_list[kMaxNodesToSort];  // By parent: what to add to a place in `rows` for that in the list.
  u32 count;
};

// A block counts its rows by parent. After the parents' counters come kWarp for rows that are not listed.
// A level that sorts has few parents, so its sorted rows share memory with the counters that it leaves
// unused.
union BlockCounters {
  u32 counters[kSharedNodes + kWarp];
  struct {
    u32 counters[kMaxNodesToSort + kWarp];
    SortedRows rows;
  } sorting;
};

// `counters` has each parent's count, and `offsets` each row's number among those of its parent.
template <class Claim>
__device__ void list_by_parent(const RowPartitioner& partitioner, const float2* gradients, u32 first_row,
                               int width, const u32 (&parents)[kRowsPerThread],
                               const u32 (&offsets)[kRowsPerThread], u32* counters, SortedRows& sorted,
                               Claim claim) {
  const u32 count = threadIdx.x < width ? counters[threadIdx.x] : 0;
  u32 in_list = 0, in_block = 0;
  if (count) {
    in_list = claim(threadIdx.x, count);
    counters[threadIdx.x] = in_block = atomicAdd(&sorted.count, count);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const u32 place = counters[parents[i]] + offsets[i];
    if (parents[i] < width) sorted.rows[place] = parents[i] * kBlockRows + i * kThreads + threadIdx.x;
  }
  if (count) sorted.to_list[threadIdx.x] = in_list - in_block;
  __syncthreads();
#pragma unroll 4
  for (u32 place = threadIdx.x, end = sorted.count; place < end; place += kThreads) {
    const u32 packed = sorted.rows[place];
    const u32 in_list = sorted.to_list[packed / kBlockRows] + place, row = first_row + packed % kBlockRows;
    partitioner.listed_rows[in_list] = row;
    if (partitioner.listed_gradients) partitioner.listed_gradients[in_list] = __ldg(gradients + row);
  }
}

// A built child's sampled rows are listed at the start of its parent's segment, in any order. A block counts
// its rows in shared memory and then claims room once a parent; past kSharedNodes parents, a block has
// hardly two rows of the same one, and each row claims its own.
template <class Rows>
__device__ void partition(const Bins& bins, const float2* gradients, const RowPartitioner& partitioner,
                          const Tree& tree, int depth, Rows rows, BlockCounters& shared) {
  u32* counters = shared.counters;
  u32 nodes[kRowsPerThread], sides[kRowsPerThread], parents[kRowsPerThread], offsets[kRowsPerThread];
  PackedCondition conditions[kRowsPerThread];
  load_positions(partitioner, depth, rows, nodes);
  const int first = tree.level_starts[depth], width = tree.level_size(depth);
  if (width == 0) {  // The tree has ended, but add_leaves will read any byte that this level adds.
    if (partitioner.position_bytes(depth + 1) > partitioner.position_bytes(depth))
      store_positions(partitioner, depth + 1, rows, nodes);
    return;
  }
  evaluate_conditions(bins, tree, rows, nodes, conditions, sides);

  const u32 unlisted = width + threadIdx.x % kWarp;  // Spare counters, so that no row needs a branch.
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    parents[i] =
        conditions[i].left != 0 & sides[i] == conditions[i].has(kBuildsRight) ? nodes[i] - first : unlisted;
    nodes[i] = conditions[i].left ? conditions[i].left + sides[i] : nodes[i];
  }
  store_positions(partitioner, depth + 1, rows, nodes);
  if (partitioner.sampled) {
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i)
      parents[i] = __ldg(partitioner.sampled + rows[i]) ? parents[i] : unlisted;
  }

  const auto claim = [&](int parent, int count) {
    return partitioner.segments[first + parent].start +
           atomicAdd(&partitioner.listed_count(parent, width), count);
  };
  if (width > kSharedNodes) {
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      if (parents[i] != unlisted) partitioner.listed_rows[claim(parents[i], 1)] = rows[i];
    }
    return;
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < width; i += kThreads) counters[i] = 0;
  const bool is_sorted = sorts_rows(width);
  if (is_sorted && threadIdx.x == 0) shared.sorting.rows.count = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) offsets[i] = atomicAdd(counters + parents[i], 1);
  __syncthreads();
  if (is_sorted)
    return list_by_parent(partitioner, gradients, rows.first - threadIdx.x, width, parents, offsets, counters,
                          shared.sorting.rows, claim);
#pragma unroll 1
  for (int i = threadIdx.x; i < width; i += kThreads) {
    if (counters[i]) counters[i] = claim(i, counters[i]);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) offsets[i] += ((volatile u32*)counters)[parents[i]];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (parents[i] != unlisted) partitioner.listed_rows[offsets[i]] = rows[i];
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kPartitionBlocks)
    partition_rows(Bins bins, i64 begin, const float2* gradients, RowPartitioner partitioner, Tree tree,
                   i64 depth) {
  __shared__ BlockCounters shared;
  with_thread_rows(begin, bins.rows, tree,
                   [&](auto rows) { partition(bins, gradients, partitioner, tree, depth, rows, shared); });
}

// Rows that have been moved down to a `depth` other than 0 are at most one step from their leaves.
extern "C" __global__ void __launch_bounds__(kThreads, 4)
    add_leaves(Bins bins, i64 begin, RowPartitioner partitioner, Tree tree, i64 depth, double scale,
               float* margins) {
  with_thread_rows(begin, bins.rows, tree, [&](auto rows) {
    u32 nodes[kRowsPerThread], sides[kRowsPerThread];
    PackedCondition conditions[kRowsPerThread];
    float before[kRowsPerThread];
    load_positions(partitioner, depth, rows, nodes);
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) before[i] = margins[rows[i]];
    for (int moved = 1; moved;) {
      evaluate_conditions(bins, tree, rows, nodes, conditions, sides);
      moved = 0;
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i) {
        nodes[i] = conditions[i].left ? conditions[i].left + sides[i] : nodes[i];
        moved |= conditions[i].left;
      }
      if (depth) break;
    }
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      if (rows.has(i)) margins[rows[i]] = before[i] + __ldg(&tree.nodes[nodes[i]].value) * (float)scale;
    }
  });
}
