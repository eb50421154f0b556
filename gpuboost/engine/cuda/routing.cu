// Routes the rows of dense pages by their tiles.
#include "structures.cuh"

using Bins = Tiles;
#include "routing.cuh"
