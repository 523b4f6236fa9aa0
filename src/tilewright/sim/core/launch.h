// What Python hands to the core, and gets back. "abi.py" mirrors these structures field for field.
#pragma once
#include "calls.h"

namespace tw::sim {

// Lines from here up are those of "tile.cuh" and not of the kernel.
constexpr int LIBRARY_LINES = 1 << 24;

// `sizes` and `strides` go from the largest stride down, in bytes. They are given only if there are gaps between
// the elements. The core sets `address`, which is what the kernel sees in place of `data`.
struct Tensor {
  const char* name;
  u8* data;
  i64 bytes, element_bytes, rank;
  const i64 *sizes, *strides;
  u64 address;
  i64 is_constant;  // It may be read before the previous kernel has finished.
};

// `line` is where the kernel makes its pointer to this buffer, or 0.
struct Allocation {
  const char* name;
  i64 offset, bytes, line;
};

// Dimensions go innermost first, and `strides` are in bytes.
struct Map {
  i64 tensor, element_bytes, rank, swizzle, im2col, tf32;
  i64 sizes[5], strides[5], box[5], lower[3], upper[3], steps[3];
};

struct Launch {
  Entry entry;
  void** parameters;
  Tensor* tensors;
  const Allocation* allocations;
  i64 tensor_count, allocation_count;
  i64 blocks, threads, cluster, shared_bytes, min_blocks, dependent, seed;
};

enum State : i64 { RUNNING, FINISHED, FAULTED };

// In `message` and `note`, "@12@" stands for line 12. A negative line means some call into "tile.cuh" after that line.
struct Outcome {
  State state;
  i64 line;
  const char *message, *note, *printed;
};

}  // namespace tw::sim
