// Every format's decoder, and the tiles that they are read through.

#pragma once

#include "formats/dense.cuh"
#include "formats/fp8.cuh"
#include "formats/integer.cuh"
#include "formats/lattice.cuh"
#include "formats/table.cuh"
#include "fragments.cuh"
#include "tile.cuh"
