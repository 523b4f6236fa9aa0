// What the runtime needs of a device. cpu.h and cuda.h each define these, and the first three types.
#pragma once
#include "instance.h"

typedef struct tw_device tw_device;  // A model's.
typedef struct tw_queue tw_queue;    // A context's.
typedef struct tw_visit tw_visit;    // What `leave` restores.

// Each is given zeroed memory, which may be closed whether or not it opened.
static tw_status open_device(tw_device *device, int ordinal);
static void close_device(tw_device *device);

// All that follows stands between these two.
static tw_status enter(const tw_device *device, tw_visit *visit);
static void leave(const tw_device *device, tw_visit *visit);

static tw_status allocate(const tw_device *device, int64_t bytes, const char *purpose, char **memory);
static void release(const tw_device *device, char *memory);
static bool holds(const tw_device *device, const void *address);

// A copy is complete when it returns. `from` may be the host's memory.
static tw_status copy(const tw_device *device, char *to, const void *from, int64_t bytes);
static tw_status wait_for_device(const tw_device *device);

static tw_status open_queue(tw_queue *queue, tw_device *device, int threads);
static void close_queue(tw_queue *queue);
static tw_status wait_for_queue(tw_queue *queue);

// Whether the caller is capturing `stream` into a graph of its own.
static tw_status is_captured(const tw_queue *queue, void *stream, bool *answer);
static tw_status run_steps(tw_queue *queue, tw_instance *instance, char *const *addresses, void *stream, bool captured);
static void drop_graph(const tw_queue *queue, tw_instance *instance);
