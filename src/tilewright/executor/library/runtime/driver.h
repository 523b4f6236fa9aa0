// NVIDIA's driver, which is opened at run time. Structures and constants are those of cuda.h, which is not needed.
#pragma once
#include <dlfcn.h>

#include "status.h"

#ifndef TW_DRIVER
#define TW_DRIVER "libcuda.so.1"
#endif

enum {
  ABI_VERSION = 12000,        // Entry points are asked for as CUDA 12.0 declares them.
  EDGE_DATA_VERSION = 12030,  // From this one on, an edge of a graph can allow programmatic dependent launch.
  LEGACY_STREAM = 1,          // CUdriverProcAddress_flags
  CU_OUT_OF_MEMORY = 2, CU_NO_DEVICE = 100, CU_NO_BINARY_FOR_GPU = 209,  // CUresult
  MULTIPROCESSOR_COUNT = 16, SHARED_BYTES_OPT_IN = 97,           // CUdevice_attribute
  CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76,                  // CUdevice_attribute
  MAX_DYNAMIC_SHARED_BYTES = 8, NON_PORTABLE_CLUSTER_SIZE = 14,  // CUfunction_attribute
  COOPERATIVE = 2, CLUSTER_DIMENSION = 4, PROGRAMMATIC_STREAM_SERIALIZATION = 6,  // CUlaunchAttributeID
  POINTER_DEVICE_ORDINAL = 9,                                    // CUpointer_attribute
  CAPTURE_RELAXED = 2,                                           // CUstreamCaptureMode
  EVENT_DISABLE_TIMING = 2,                                      // CUevent_flags
  PROGRAMMATIC_PORT = 1, PROGRAMMATIC_DEPENDENCY = 1,            // Of a CUgraphEdgeData.
  NO_INTERLEAVE = 0, PROMOTE_128_BYTES = 2, FILL_WITH_ZERO = 0,  // Of a tensor map.
};

typedef struct {
  int id;
  _Alignas(8) unsigned value[16];
} cu_attribute;  // CUlaunchAttribute

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  cu_attribute *attributes;
  unsigned attribute_count;
} cu_config;  // CUlaunchConfig

typedef struct {
  void *function;
  unsigned grid[3], block[3], shared_bytes;
  void **parameters, **extra, *kernel, *context;
} cu_node;  // CUDA_KERNEL_NODE_PARAMS_v2

typedef struct {
  _Alignas(128) uint64_t opaque[16];
} cu_tensor_map;

// Every handle is a `void *`.
#define DRIVER_FUNCTIONS(F)                                                                                          \
  F(cuGetErrorName, int, const char **)                                                                              \
  F(cuInit, unsigned)                                                                                                \
  F(cuDriverGetVersion, int *)                                                                                       \
  F(cuDeviceGetCount, int *)                                                                                         \
  F(cuDeviceGet, int *, int)                                                                                         \
  F(cuDeviceGetAttribute, int *, int, int)                                                                           \
  F(cuDevicePrimaryCtxRetain, void **, int)                                                                          \
  F(cuDevicePrimaryCtxRelease, int)                                                                                  \
  F(cuCtxPushCurrent, void *)                                                                                        \
  F(cuCtxPopCurrent, void **)                                                                                        \
  F(cuCtxSynchronize, void)                                                                                          \
  F(cuThreadExchangeStreamCaptureMode, int *)                                                                        \
  F(cuMemAlloc, char **, size_t)                                                                                     \
  F(cuMemFree, char *)                                                                                               \
  F(cuMemcpy, char *, const void *, size_t)                                                                          \
  F(cuPointerGetAttribute, void *, int, const void *)                                                                \
  F(cuStreamSynchronize, void *)                                                                                     \
  F(cuStreamIsCapturing, void *, int *)                                                                              \
  F(cuStreamWaitEvent, void *, void *, unsigned)                                                                     \
  F(cuEventCreate, void **, unsigned)                                                                                \
  F(cuEventRecord, void *, void *)                                                                                   \
  F(cuEventSynchronize, void *)                                                                                      \
  F(cuEventDestroy, void *)                                                                                          \
  F(cuModuleLoadData, void **, const void *)                                                                         \
  F(cuModuleUnload, void *)                                                                                          \
  F(cuModuleGetFunction, void **, void *, const char *)                                                              \
  F(cuFuncSetAttribute, void *, int, int)                                                                            \
  F(cuOccupancyMaxActiveClusters, int *, void *, const cu_config *)                                                  \
  F(cuOccupancyMaxActiveBlocksPerMultiprocessor, int *, void *, int, size_t)                                         \
  F(cuTensorMapEncodeTiled, cu_tensor_map *, int, uint32_t, void *, const int64_t *, const int64_t *,                \
    const uint32_t *, const uint32_t *, int, int, int, int)                                                          \
  F(cuTensorMapEncodeIm2col, cu_tensor_map *, int, uint32_t, void *, const int64_t *, const int64_t *, const int *,  \
    const int *, uint32_t, uint32_t, const uint32_t *, int, int, int, int)                                           \
  F(cuLaunchKernelEx, const cu_config *, void *, void **, void **)                                                   \
  F(cuGraphCreate, void **, unsigned)                                                                                \
  F(cuGraphDestroy, void *)                                                                                          \
  F(cuGraphAddKernelNode, void **, void *, void *const *, size_t, const cu_node *)                                   \
  F(cuGraphKernelNodeSetAttribute, void *, int, const void *)                                                        \
  F(cuGraphInstantiateWithFlags, void **, void *, unsigned long long)                                                \
  F(cuGraphExecKernelNodeSetParams, void *, void *, const cu_node *)                                                 \
  F(cuGraphExecDestroy, void *)                                                                                      \
  F(cuGraphLaunch, void *, void *)

typedef struct {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
  DRIVER_FUNCTIONS(DECLARE)
  int (*cuGraphAddDependencies)(void *, void *const *, void *const *, const uint8_t *edge, size_t);  // Or NULL.
  int version;
} tw_driver;

static tw_status driver_failure(const tw_driver *driver, int result, const char *action) {
  const char *name = NULL;
  if (driver->cuGetErrorName(result, &name) || !name) name = "an unknown error";
  if (result == CU_OUT_OF_MEMORY) return fail(TW_OUT_OF_MEMORY, "the GPU is out of memory, in %s", action);
  if (result == 700 || result == 710 || (714 <= result && result <= 719))  // A kernel broke a rule.
    return fail(TW_KERNEL_FAULT, "%s failed with %s: an earlier kernel faulted or failed an assertion, as it does for "
                "an index out of range, and this process can no longer use the GPU", action, name);
  const tw_status status = result == CU_NO_BINARY_FOR_GPU ? TW_WRONG_DEVICE : TW_DRIVER_ERROR;
  return fail(status, "%s failed with %s (%d)", action, name, result);
}

// Calls a function of the `driver` in scope, and returns if it fails.
#define CUDA(name, ...)                                       \
  do {                                                        \
    const int result = driver->name(__VA_ARGS__);             \
    if (result) return driver_failure(driver, result, #name); \
  } while (0)

// The driver is never closed, since it keeps threads of its own.
static tw_status open_driver(tw_driver *driver) {
  void *library = dlopen(TW_DRIVER, RTLD_NOW | RTLD_LOCAL);
  if (!library) return fail(TW_NO_DRIVER, "no NVIDIA driver was found: %s", dlerror());
  int (*find)(const char *, void *, int, uint64_t, void *) = NULL;
  *(void **)&find = dlsym(library, "cuGetProcAddress_v2");
#define FIND(name, ...)                                                                          \
  if (!find || find(#name, &driver->name, ABI_VERSION, LEGACY_STREAM, NULL) || !driver->name)    \
    return fail(TW_NO_DRIVER, "the NVIDIA driver lacks %s; install one for CUDA 12 or later", #name);
  DRIVER_FUNCTIONS(FIND)
  CUDA(cuDriverGetVersion, &driver->version);
  if (driver->version / 1000 < LIBRARY.code.release)
    return fail(TW_NO_DRIVER, "the kernels were compiled by CUDA %d, but the NVIDIA driver is for CUDA %d",
                LIBRARY.code.release, driver->version / 1000);
  if (driver->version >= EDGE_DATA_VERSION)
    find("cuGraphAddDependencies", &driver->cuGraphAddDependencies, EDGE_DATA_VERSION, LEGACY_STREAM, NULL);
  const int result = driver->cuInit(0);
  if (result == CU_NO_DEVICE) return fail(TW_WRONG_DEVICE, "the NVIDIA driver sees no GPU");
  if (result) driver_failure(driver, result, "starting the NVIDIA driver");
  return result ? TW_NO_DRIVER : TW_OK;
}
