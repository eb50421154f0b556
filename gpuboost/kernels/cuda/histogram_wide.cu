// Sums gradient pairs of up to 60 bits. Shared memory adds 32, so the rows are passed once for each digit.
#define DIGITS 3
#include "histogram.cu"
#include "histogram_merged.cu"
#include "histogram_narrow.cu"
