// Runs an instance on a GPU: launch by launch at first, and as a CUDA graph once its shape recurs.
//
// A graph works on the caller's own tensors. When one has moved, only the nodes that touch it are given new parameters.
#pragma once
#include "cuda.h"

enum { RUNS_BEFORE_GRAPH = 2, FEWEST_GRAPH_STEPS = 2 };  // To build a graph costs as much as a few runs without.

// Each run waits for `last_use`, since the workspace and the state may have been used on another stream.
struct tw_queue {
  tw_device *device;
  void *last_use;
};

// `nodes` has one for each launch of the steps, which is NULL if its grid is empty.
typedef struct tw_graph {
  void *graph, *executable;
  char *addresses[TW_ENDS];
  void *nodes[];
} tw_graph;

// One launch, with all that the driver reads through pointers.
typedef struct {
  cu_tensor_map maps[TW_MAPS];
  int64_t arguments[TW_OPERANDS];
  void *parameters[TW_PARAMETERS];
  cu_node node;
  cu_attribute together;  // Which blocks start together: a cluster or the whole grid. Its id is 0 for neither.
} tw_bound;

static tw_status open_queue(tw_queue *queue, tw_device *device, int threads) {
  const tw_driver *driver = &device->driver;
  queue->device = device;
  CUDA(cuEventCreate, &queue->last_use, EVENT_DISABLE_TIMING);
  return TW_OK;
}

static void close_queue(tw_queue *queue) {
  if (queue->last_use) queue->device->driver.cuEventDestroy(queue->last_use);
}

static tw_status wait_for_queue(tw_queue *queue) {
  const tw_driver *driver = &queue->device->driver;
  if (queue->last_use) CUDA(cuEventSynchronize, queue->last_use);
  return TW_OK;
}

static tw_status is_captured(const tw_queue *queue, void *stream, bool *answer) {
  const tw_driver *driver = &queue->device->driver;
  int status = 0;
  if (stream) CUDA(cuStreamIsCapturing, stream, &status);
  *answer = status != 0;
  return TW_OK;
}

// ---- Launches ----

static tw_status encode_map(const tw_driver *driver, const tw_tensor_map *map, void *address, const int64_t *sizes,
                            cu_tensor_map *encoded) {
  const int64_t *strides = sizes + map->rank;
  if (map->is_im2col)
    CUDA(cuTensorMapEncodeIm2col, encoded, map->type, map->rank, address, sizes, strides, map->lower, map->upper,
         map->box[0], map->box[1], map->steps, NO_INTERLEAVE, map->swizzle, PROMOTE_128_BYTES, FILL_WITH_ZERO);
  else
    CUDA(cuTensorMapEncodeTiled, encoded, map->type, map->rank, address, sizes, strides, map->box, map->steps,
         NO_INTERLEAVE, map->swizzle, PROMOTE_128_BYTES, FILL_WITH_ZERO);
  return TW_OK;
}

// Completes `bound`, which has the step's arguments. It leaves a grid of 0 if there is nothing to launch.
static tw_status bind_launch(const tw_device *device, int number, tw_bound *bound) {
  const tw_launch *launch = &LIBRARY.code.launches[number];
  const tw_function *function = &device->functions[number];
  int64_t values[1 + TW_MAPS * 2 * TW_MAP_RANK];
  if (!launch->geometry(bound->arguments, values) || values[0] > INT32_MAX)
    return REFUSE("at these shapes `%s` needs more blocks than a GPU allows", launch->name);
  const int blocks = MAX(values[0], 0);
  // Clusters of half the size are used where they save a second wave.
  const bool halves = launch->may_halve && function->resident < blocks && blocks <= function->resident_halved;
  const unsigned grid = launch->is_persistent ? MIN(blocks, function->resident) : blocks;
  const unsigned cluster = halves ? launch->cluster / 2 : launch->cluster;
  const bool spreads = launch->lone_bytes && blocks <= device->multiprocessors;
  const unsigned shared_bytes = spreads ? launch->lone_bytes : launch->shared_bytes;
  bound->together = launch->is_cooperative ? (cu_attribute){COOPERATIVE, {1}}
                                           : (cu_attribute){cluster > 1 ? CLUSTER_DIMENSION : 0, {cluster, 1, 1}};
  bound->node = (cu_node){function->handle, {grid, 1, 1}, {launch->threads, 1, 1}, shared_bytes,
                          bound->parameters, NULL, NULL, NULL};
  const int64_t *sizes = values + 1;
  cu_tensor_map *encoded = bound->maps;
  for (int k = 0; grid && k < launch->parameter_count; ++k) {
    const tw_parameter *parameter = &launch->parameters[k];
    int64_t *argument = &bound->arguments[parameter->argument];  // A narrower scalar is its first bytes.
    bound->parameters[k] = argument;
    if (!parameter->map) continue;
    TRY(encode_map(&device->driver, parameter->map, (void *)*argument, sizes, encoded));
    bound->parameters[k] = encoded++;
    sizes += 2 * parameter->map->rank - 1;
  }
  return TW_OK;
}

#define FOR_LAUNCHES(number, step)                \
  for (int number = (step)->kernel->first_launch; \
       number < (step)->kernel->first_launch + (step)->kernel->launch_count; ++number)

// The first launch is never a dependent one, since the kernel before it is the caller's.
static tw_status launch_steps(const tw_device *device, const tw_instance *instance, char *const *addresses,
                              void *stream) {
  const tw_driver *driver = &device->driver;
  tw_bound bound;
  bool is_first = true;
  for (int k = 0; k < instance->step_count; ++k) {
    find_arguments(instance, instance->steps[k], addresses, bound.arguments);
    FOR_LAUNCHES(number, instance->steps[k]) {
      TRY(bind_launch(device, number, &bound));
      const cu_node *node = &bound.node;
      if (!node->grid[0]) continue;
      cu_attribute attributes[2];
      cu_config config = {{node->grid[0], 1, 1}, {node->block[0], 1, 1}, node->shared_bytes, stream, attributes, 0};
      if (bound.together.id) attributes[config.attribute_count++] = bound.together;
      if (LIBRARY.code.launches[number].is_dependent && !is_first)
        attributes[config.attribute_count++] = (cu_attribute){PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
      CUDA(cuLaunchKernelEx, &config, node->function, node->parameters, NULL);
      is_first = false;
    }
  }
  return TW_OK;
}

// ---- Graphs ----

static void drop_graph(const tw_queue *queue, tw_instance *instance) {
  tw_graph *graph = instance->graph;
  if (graph && graph->executable) queue->device->driver.cuGraphExecDestroy(graph->executable);
  if (graph && graph->graph) queue->device->driver.cuGraphDestroy(graph->graph);
  free(graph);
  instance->graph = NULL;
}

static tw_status add_node(const tw_driver *driver, void *graph, const tw_bound *bound, bool is_dependent, void *last,
                          void **node) {
  const bool overlaps = is_dependent && last && driver->cuGraphAddDependencies;
  const uint8_t edge[8] = {PROGRAMMATIC_PORT, 0, PROGRAMMATIC_DEPENDENCY};
  const bool follows = last && !overlaps;
  CUDA(cuGraphAddKernelNode, node, graph, follows ? &last : NULL, follows, &bound->node);
  if (bound->together.id) CUDA(cuGraphKernelNodeSetAttribute, *node, bound->together.id, bound->together.value);
  if (overlaps) CUDA(cuGraphAddDependencies, graph, &last, node, edge, 1);
  return TW_OK;
}

// Node by node: a capture would take in whatever other threads put on the stream.
static tw_status build_graph(const tw_device *device, tw_instance *instance, char *const *addresses) {
  const tw_driver *driver = &device->driver;
  size_t count = 0;
  for (int k = 0; k < instance->step_count; ++k) count += instance->steps[k]->kernel->launch_count;
  tw_graph *graph = instance->graph = calloc(1, sizeof *graph + count * sizeof *graph->nodes);
  if (!graph) return no_host_memory();
  CUDA(cuGraphCreate, &graph->graph, 0);
  tw_bound bound;
  void **node = graph->nodes, *last = NULL;
  for (int k = 0; k < instance->step_count; ++k) {
    find_arguments(instance, instance->steps[k], addresses, bound.arguments);
    FOR_LAUNCHES(number, instance->steps[k]) {
      TRY(bind_launch(device, number, &bound));
      if (bound.node.grid[0]) {
        TRY(add_node(driver, graph->graph, &bound, LIBRARY.code.launches[number].is_dependent, last, node));
        last = *node;
      }
      ++node;
    }
  }
  CUDA(cuGraphInstantiateWithFlags, &graph->executable, graph->graph, 0);
  memcpy(graph->addresses, addresses, sizeof graph->addresses);
  return TW_OK;
}

static bool has_moved(const tw_step *step, char *const *before, char *const *now) {
  for (int k = 0; k < step->operand_count; ++k) {
    const int address = step->operands[k].address;
    if (address != SCALAR && address < TW_ENDS && before[address] != now[address]) return true;
  }
  return false;
}

// New parameters do not reach the replays that are already queued.
static tw_status move_graph(const tw_device *device, const tw_instance *instance, char *const *addresses) {
  const tw_driver *driver = &device->driver;
  tw_graph *graph = instance->graph;
  if (!memcmp(graph->addresses, addresses, sizeof graph->addresses)) return TW_OK;
  tw_bound bound;
  void **nodes = graph->nodes;
  for (int k = 0; k < instance->step_count; nodes += instance->steps[k++]->kernel->launch_count) {
    const tw_step *step = instance->steps[k];
    if (!has_moved(step, graph->addresses, addresses)) continue;
    find_arguments(instance, step, addresses, bound.arguments);
    FOR_LAUNCHES(number, step) {
      void *node = nodes[number - step->kernel->first_launch];
      TRY(bind_launch(device, number, &bound));
      if (node) CUDA(cuGraphExecKernelNodeSetParams, graph->executable, node, &bound.node);
    }
  }
  memcpy(graph->addresses, addresses, sizeof graph->addresses);
  return TW_OK;
}

// If a graph cannot be had, as when memory is short, the shape is launched without, and later tries again.
static void update_graph(tw_queue *queue, tw_instance *instance, char *const *addresses) {
  if (instance->runs < RUNS_BEFORE_GRAPH || instance->step_count < FEWEST_GRAPH_STEPS) return;
  if ((instance->graph ? move_graph(queue->device, instance, addresses)
                       : build_graph(queue->device, instance, addresses))) {
    drop_graph(queue, instance);
    instance->runs = 0;
  }
}

static tw_status run_steps(tw_queue *queue, tw_instance *instance, char *const *addresses, void *stream,
                           bool captured) {
  const tw_driver *driver = &queue->device->driver;
  if (!instance->runs) TRY(load_kernels(queue->device, instance));
  if (captured) return launch_steps(queue->device, instance, addresses, stream);
  update_graph(queue, instance, addresses);
  instance->runs += instance->runs < RUNS_BEFORE_GRAPH;
  CUDA(cuStreamWaitEvent, stream, queue->last_use, 0);
  tw_status status = TW_OK;
  if (instance->graph) CUDA(cuGraphLaunch, instance->graph->executable, stream);
  else status = launch_steps(queue->device, instance, addresses, stream);
  CUDA(cuEventRecord, queue->last_use, stream);
  return status;
}
