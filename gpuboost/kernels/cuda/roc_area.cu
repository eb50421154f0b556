// The area under the ROC curve of sorted rows. cpu/ranking.py does the same float64 operations.
#include "ranking_structs.cuh"
#include "scan.cuh"

constexpr int kTile = 1024;

// A block for each tile of slots: sums the positive weight within it. Slot `rows` stands for the end.
extern "C" __global__ void __launch_bounds__(kTile) sum_positives(SortOrder ranking, i64 rows, RocSums sums) {
  const i64 slot = thread_index();
  i64 total = 0;
  const i64 before = block_prefix(slot < rows ? sums.positive[ranking.rows[slot]] : 0, total);
  if (slot <= rows) sums.before_slots[slot] = before;
  if (threadIdx.x == 0) sums.before_tiles[blockIdx.x] = total;
}

// One block: turns each tile's total into that of the tiles before it.
extern "C" __global__ void __launch_bounds__(kTile) sum_tiles(i64 tiles, RocSums sums, i64* area) {
  i64 total = 0;
  for (i64 first = 0; first < tiles; first += kTile) {
    const i64 tile = first + threadIdx.x,
              before = block_prefix(tile < tiles ? sums.before_tiles[tile] : 0, total);
    if (tile < tiles) sums.before_tiles[tile] = before;
  }
  if (threadIdx.x == 0) *area = 0;
}

// The last slot in that direction with the same score. Its steps double and then halve, as most ties are
// short.
__device__ i64 end_of_tie(const i64* keys, i64 rows, i64 slot, i64 step) {
  const int score = keys[slot] >> 32;
  const auto is_tied = [&](i64 other) { return other >= 0 && other < rows && keys[other] >> 32 == score; };
  for (; is_tied(slot + step); step *= 2) slot += step;
  while (step /= 2) {
    if (is_tied(slot + step)) slot += step;
  }
  return slot;
}

// A thread for each slot: adds the pairs in which its negative weight ranks below a positive, and half of
// ties.
extern "C" __global__ void __launch_bounds__(kTile)
    add_roc_area(SortOrder ranking, i64 rows, RocSums sums, double all_pairs, double scale, u64* area) {
  const i64 slot = thread_index(), negative = slot < rows ? sums.negative[ranking.rows[slot]] : 0;
  const auto before = [&](i64 other) { return sums.before_slots[other] + sums.before_tiles[other / kTile]; };
  i64 term = 0, total = 0;
  if (negative) {
    const i64 above = before(end_of_tie(ranking.keys, rows, slot, -1));
    const i64 tied = before(end_of_tie(ranking.keys, rows, slot, 1) + 1) - above;
    term = __double2ll_rn((0.5 * (double)tied + (double)above) * (double)negative / all_pairs * scale);
  }
  block_prefix(term, total);
  if (threadIdx.x == 0) atomicAdd(area, (u64)total);
}
