// The rows that a batch's histograms hold. Its items count them node after node, from `begin` to `end`.
#pragma once
#include "structs.cuh"

struct BuiltRows {
  const Span* spans;               // By slot.
  const int* listed;               // Null if the items are the page's own rows.
  const float2* listed_gradients;  // Null if they must be fetched by row.
  int slots, begin, end;

  __device__ BuiltRows(const RowPartitioner& partitioner, const Tree& tree, const Level& level) {
    const int per_pair = level.builds_both ? 2 : 1, first = per_pair * level.first_pair;
    const int pairs = level.depth ? tree.level_size(level.depth) / 2 : 1;
    spans = partitioner.spans + (level.depth > 0) + first;
    listed = level.depth || partitioner.sampled ? partitioner.listed_rows : nullptr;
    // list_siblings copies no gradients.
    const bool may_have_copy = partitioner.listed_gradients && level.depth && !level.builds_both;
    listed_gradients = may_have_copy && sorts_rows(tree.level_size(level.depth - 1))
                           ? partitioner.listed_gradients
                           : nullptr;
    slots = per_pair * max(min((int)level.pairs, pairs - (int)level.first_pair), 0);
    begin = first ? spans[-1].end : 0;
    end = slots ? spans[slots - 1].end : begin;
  }

  // The first for which the condition holds. It must hold for all later ones, and for the last.
  template <class Condition>
  __device__ int first_slot(Condition holds) const {
    int low = 0, high = slots - 1;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (holds(middle))
        high = middle;
      else
        low = middle + 1;
    }
    return low;
  }

  __device__ int first_item(int slot) const { return slot ? spans[slot - 1].end : begin; }
};

// blockIdx.z is the output of a gradient sketch, or 0.
struct OutputStrides {
  i64 gradients, histograms;

  __device__ const float2* own(const float2* first) const { return first + blockIdx.z * gradients; }
  __device__ SplitBuffers own(SplitBuffers first) const {
    first.histograms += blockIdx.z * histograms;
    first.units += 2 * blockIdx.z;
    return first;
  }
};
