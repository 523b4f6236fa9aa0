// The CPU as a device. A run is complete when it returns.
#pragma once
#include "device.h"
#include "threads.h"

enum { TENSOR_ALIGNMENT = 1, CACHE_LINE = 64 };

struct tw_device {
  char unused;
};
struct tw_visit {
  char unused;
};
struct tw_queue {
  tw_pool pool;
};

static tw_status open_device(tw_device *device, int ordinal) {
  if (ordinal != 0) return fail(TW_WRONG_DEVICE, "the library runs on the CPU, which is device 0, not %d", ordinal);
  const char *missing = LIBRARY.code.missing_feature();
  if (missing)
    return fail(TW_WRONG_DEVICE, "the library was built for a CPU with %s, which this one lacks; build it again",
                missing);
  return TW_OK;
}

static void close_device(tw_device *device) {}
static tw_status enter(const tw_device *device, tw_visit *visit) { return TW_OK; }
static void leave(const tw_device *device, tw_visit *visit) {}

static tw_status allocate(const tw_device *device, int64_t bytes, const char *purpose, char **memory) {
  void *found = NULL;
  if (posix_memalign(&found, CACHE_LINE, MAX(bytes, 1)))
    return fail(TW_OUT_OF_MEMORY, "there is not enough memory for %" PRId64 " bytes of %s", bytes, purpose);
  *memory = found;
  return TW_OK;
}

static void release(const tw_device *device, char *memory) { free(memory); }
static bool holds(const tw_device *device, const void *address) { return true; }

static tw_status copy(const tw_device *device, char *to, const void *from, int64_t bytes) {
  if (bytes) memcpy(to, from, bytes);
  return TW_OK;
}

static tw_status wait_for_device(const tw_device *device) { return TW_OK; }

static tw_status open_queue(tw_queue *queue, tw_device *device, int threads) {
  open_pool(&queue->pool, threads);
  return TW_OK;
}

static void close_queue(tw_queue *queue) { close_pool(&queue->pool); }
static tw_status wait_for_queue(tw_queue *queue) { return TW_OK; }
static void drop_graph(const tw_queue *queue, tw_instance *instance) {}

static tw_status is_captured(const tw_queue *queue, void *stream, bool *answer) {
  *answer = false;
  return TW_OK;
}

// `axes` has the extent and the stride of each of `rank` axes.
static tw_status check_indices(const tw_step *step, const char *at, const int64_t *rule, const int64_t *axes,
                               int rank) {
  const int64_t width = rule[0], low = rule[1], end = rule[2];
  for (int64_t k = 0; rank && k < axes[0]; ++k)
    TRY(check_indices(step, at + k * axes[1] * width, rule, axes + 2, rank - 1));
  if (rank) return TW_OK;
  const int64_t index = width == 8   ? *(const int64_t *)at
                        : width == 4 ? *(const int32_t *)at
                        : width == 2 ? *(const int16_t *)at
                                     : *(const int8_t *)at;
  if (low <= index && index < end) return TW_OK;
  return REFUSE("index %" PRId64 " is out of range in `%s`, which selects from %" PRId64 " entries", index,
                step->operator_name, end);
}

static tw_status run_steps(tw_queue *queue, tw_instance *instance, char *const *addresses, void *stream,
                           bool captured) {
  const tw_team team = {run_in_pool, queue->pool.helper_count + 1};
  current_pool = &queue->pool;
  for (int k = 0; k < instance->step_count; ++k) {
    const tw_step *step = instance->steps[k];
    const tw_kernel *kernel = step->kernel;
    int64_t arguments[TW_OPERANDS + TW_GEMMS];
    find_arguments(instance, step, addresses, arguments);
    if (!kernel) {
      TRY(check_indices(step, (const char *)arguments[0], arguments + 1, arguments + 4, (step->operand_count - 4) / 2));
      continue;
    }
    for (int gemm = 0; gemm < kernel->gemm_count; ++gemm)
      arguments[step->operand_count + gemm] = (int64_t)kernel->gemms[gemm];
    const int fault = kernel->run(team, arguments);
    if (fault < 0) return fail(TW_OUT_OF_MEMORY, "there is not enough memory for the tiles of `%s`", kernel->name);
    if (fault > 0) return fail(TW_KERNEL_FAULT, "%s", kernel->faults[fault - 1]);
  }
  return TW_OK;
}
