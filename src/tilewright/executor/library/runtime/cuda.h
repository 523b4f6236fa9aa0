// A GPU as a device: its context, its memory and its loaded code. cuda_launch.h runs the steps.
#pragma once
#include <pthread.h>

#include "device.h"
#include "driver.h"

enum { TENSOR_ALIGNMENT = 16, PORTABLE_CLUSTER = 8 };

// How many blocks run at once, in whole clusters and in halves.
typedef struct {
  void *handle;
  int resident, resident_halved;
} tw_function;

// A kernel is loaded under the `lock`, when a shape first needs it.
struct tw_device {
  tw_driver driver;
  int ordinal, handle, multiprocessors;
  void *context;
  pthread_mutex_t lock;
  void **modules;
  tw_function *functions;
};

struct tw_visit {
  int capture_mode;
};

static tw_status check_gpu(tw_device *device) {
  const tw_driver *driver = &device->driver;
  const tw_code *code = &LIBRARY.code;
  int count, major, minor, shared_bytes;
  CUDA(cuDeviceGetCount, &count);
  if (device->ordinal < 0 || device->ordinal >= count)
    return fail(TW_WRONG_DEVICE, "there is no GPU %d: the NVIDIA driver sees %d", device->ordinal, count);
  CUDA(cuDeviceGet, &device->handle, device->ordinal);
  CUDA(cuDeviceGetAttribute, &major, CAPABILITY_MAJOR, device->handle);
  CUDA(cuDeviceGetAttribute, &minor, CAPABILITY_MINOR, device->handle);
  CUDA(cuDeviceGetAttribute, &shared_bytes, SHARED_BYTES_OPT_IN, device->handle);
  CUDA(cuDeviceGetAttribute, &device->multiprocessors, MULTIPROCESSOR_COUNT, device->handle);
  if (major != code->major || minor < code->minor)
    return fail(TW_WRONG_DEVICE, "the library was built for %s, but GPU %d is an sm_%d%d", SIGNATURE.target,
                device->ordinal, major, minor);
  if (code->shared_bytes > (unsigned)shared_bytes)
    return fail(TW_WRONG_DEVICE, "a kernel needs %u bytes of shared memory, but GPU %d allows a block %d",
                code->shared_bytes, device->ordinal, shared_bytes);
  return TW_OK;
}

// It uses the primary context, as the CUDA runtime does, and so takes that one's pointers and streams.
static tw_status open_device(tw_device *device, int ordinal) {
  const tw_driver *driver = &device->driver;
  pthread_mutex_init(&device->lock, NULL);
  device->ordinal = ordinal;
  TRY(open_driver(&device->driver));
  TRY(check_gpu(device));
  device->modules = new_array(LIBRARY.kernel_count, sizeof *device->modules);
  device->functions = new_array(LIBRARY.code.launch_count, sizeof *device->functions);
  if (!device->modules || !device->functions) return no_host_memory();
  CUDA(cuDevicePrimaryCtxRetain, &device->context, device->handle);
  return TW_OK;
}

static void close_device(tw_device *device) {
  tw_visit visit;
  if (device->context && enter(device, &visit) == TW_OK) {
    for (int k = 0; k < LIBRARY.kernel_count; ++k)
      if (device->modules[k]) device->driver.cuModuleUnload(device->modules[k]);
    leave(device, &visit);
  }
  if (device->context) device->driver.cuDevicePrimaryCtxRelease(device->handle);
  free(device->modules);
  free(device->functions);
  pthread_mutex_destroy(&device->lock);
}

// In the relaxed mode, this thread may load and allocate while any other captures a stream.
static tw_status enter(const tw_device *device, tw_visit *visit) {
  const tw_driver *driver = &device->driver;
  CUDA(cuCtxPushCurrent, device->context);
  visit->capture_mode = CAPTURE_RELAXED;
  driver->cuThreadExchangeStreamCaptureMode(&visit->capture_mode);
  return TW_OK;
}

static void leave(const tw_device *device, tw_visit *visit) {
  void *context;
  device->driver.cuThreadExchangeStreamCaptureMode(&visit->capture_mode);
  device->driver.cuCtxPopCurrent(&context);
}

// ---- Memory ----

static tw_status allocate(const tw_device *device, int64_t bytes, const char *purpose, char **memory) {
  char *found = NULL;
  const int result = device->driver.cuMemAlloc(&found, MAX(bytes, 1));
  if (result == CU_OUT_OF_MEMORY)
    return fail(TW_OUT_OF_MEMORY, "GPU %d has not enough memory for %" PRId64 " bytes of %s", device->ordinal, bytes,
                purpose);
  if (result) return driver_failure(&device->driver, result, "cuMemAlloc");
  *memory = found;
  return TW_OK;
}

static void release(const tw_device *device, char *memory) {
  if (memory) device->driver.cuMemFree(memory);
}

// A kernel that met any other address would fault, and so end the context.
static bool holds(const tw_device *device, const void *address) {
  int ordinal = -1;
  return !device->driver.cuPointerGetAttribute(&ordinal, POINTER_DEVICE_ORDINAL, address) && ordinal == device->ordinal;
}

static tw_status copy(const tw_device *device, char *to, const void *from, int64_t bytes) {
  const tw_driver *driver = &device->driver;
  if (!bytes) return TW_OK;
  CUDA(cuMemcpy, to, from, bytes);
  CUDA(cuStreamSynchronize, NULL);
  return TW_OK;
}

static tw_status wait_for_device(const tw_device *device) {
  const int result = device->driver.cuCtxSynchronize();
  return result ? driver_failure(&device->driver, result, "cuCtxSynchronize") : TW_OK;
}

// ---- Code ----

// Clusters leave some SMs idle, and only the driver knows how many.
static tw_status count_resident(const tw_device *device, const tw_launch *launch, void *function, unsigned cluster,
                                int *blocks) {
  const tw_driver *driver = &device->driver;
  cu_attribute attribute = {CLUSTER_DIMENSION, {cluster, 1, 1}};
  const cu_config config = {{cluster, 1, 1}, {launch->threads, 1, 1}, launch->shared_bytes, NULL, &attribute, 1};
  if (cluster > 1) CUDA(cuOccupancyMaxActiveClusters, blocks, function, &config);
  else CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, blocks, function, launch->threads, launch->shared_bytes);
  *blocks *= cluster > 1 ? (int)cluster : device->multiprocessors;
  return TW_OK;
}

static tw_status load_function(const tw_device *device, void *module, const tw_launch *launch, tw_function *loaded) {
  const tw_driver *driver = &device->driver;
  tw_function function = {0};
  CUDA(cuModuleGetFunction, &function.handle, module, launch->name);
  CUDA(cuFuncSetAttribute, function.handle, MAX_DYNAMIC_SHARED_BYTES, MAX(launch->shared_bytes, launch->lone_bytes));
  if (launch->cluster > PORTABLE_CLUSTER) CUDA(cuFuncSetAttribute, function.handle, NON_PORTABLE_CLUSTER_SIZE, 1);
  if (launch->is_persistent || launch->cluster > 1) {
    TRY(count_resident(device, launch, function.handle, launch->cluster, &function.resident));
    if (!function.resident)
      return fail(TW_WRONG_DEVICE, "GPU %d cannot hold %u block(s) of `%s` at once", device->ordinal, launch->cluster,
                  launch->name);
  }
  if (launch->may_halve)
    TRY(count_resident(device, launch, function.handle, launch->cluster / 2, &function.resident_halved));
  *loaded = function;
  return TW_OK;
}

static tw_status load_kernel(tw_device *device, const tw_kernel *kernel) {
  const tw_driver *driver = &device->driver;
  void **module = &device->modules[kernel - LIBRARY.kernels], *loaded = *module;
  if (!loaded) CUDA(cuModuleLoadData, &loaded, kernel->cubin);
  *module = loaded;
  for (int k = kernel->first_launch; k < kernel->first_launch + kernel->launch_count; ++k)
    if (!device->functions[k].handle)
      TRY(load_function(device, loaded, &LIBRARY.code.launches[k], &device->functions[k]));
  return TW_OK;
}

static tw_status load_kernels(tw_device *device, const tw_instance *instance) {
  tw_status status = TW_OK;
  pthread_mutex_lock(&device->lock);
  for (int k = 0; k < instance->step_count && status == TW_OK; ++k)
    status = load_kernel(device, instance->steps[k]->kernel);
  pthread_mutex_unlock(&device->lock);
  return status;
}
