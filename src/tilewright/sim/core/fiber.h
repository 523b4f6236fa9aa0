// Fibers: stacks that are scheduled cooperatively on one system thread.
#pragma once
#include "scalars.h"

#if defined(__x86_64__) && defined(__ELF__) && !defined(TW_PORTABLE_FIBERS)
#define TW_OWN_SWITCH
#else
#include <ucontext.h>
#endif

namespace tw::sim {

struct Fiber {
  static constexpr u64 STACK_BYTES = 640 << 10;  // A GPU thread may have 512 KiB of local memory.
  u8* top = nullptr;
#ifdef TW_OWN_SWITCH
  void* context;
#else
  ucontext_t context;
#endif

  // Makes the next switch to this fiber call `body`, which must not return. Stacks are numbered, and kept for reuse.
  // Returns false if there is no memory for it.
  bool start(int stack, void (*body)());
  void switch_to(Fiber& next);
  bool holds(const void* pointer) const { return u64(top) - u64(pointer) <= STACK_BYTES; }
};

}  // namespace tw::sim
