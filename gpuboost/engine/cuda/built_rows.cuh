// The rows that a window's histograms hold. Its items count them node after node, from `begin` to `end`.
#pragma once
#include "structures.cuh"

struct BuiltRows {
  const Span* spans;  // By slot.
  const int* listed;  // Null if the items are the page's own rows.
  int slots, begin, end;

  __device__ BuiltRows(const Routes& routes, const Tree& tree, const Level& level) {
    const int first = 2 * level.first_pair, nodes = level.depth ? tree.level_size(level.depth) : 2;
    spans = routes.spans + (level.depth > 0) + first;
    listed = level.depth || routes.sampled ? routes.listed_rows : nullptr;
    slots = level.builds_both ? min(2 * (int)level.pairs, nodes - first) : nodes / 2;
    begin = first ? spans[-1].end : 0;
    end = slots ? spans[slots - 1].end : begin;
  }

  __device__ int slot_of(int item) const {
    int low = 0, high = slots - 1;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (spans[middle].end > item)
        high = middle;
      else
        low = middle + 1;
    }
    return low;
  }

  // From a slot's items to their places in the list.
  __device__ int offset(int slot) const { return spans[slot].start - (slot ? spans[slot - 1].end : begin); }
};
