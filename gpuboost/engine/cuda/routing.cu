// Routes the rows of dense pages.
#include "structures.cuh"

using Bins = Tiles;
#include "routing.cuh"
