// The C interface of `NAME`, a model that Tilewright compiled. Link libNAME.so, and load NAME.safetensors.
// SIGNATURE
//
// No function aborts or prints. Each returns a status, and leaves a message for NAME_last_error.
#ifndef NAME_H_INCLUDED
#define NAME_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

#if !defined(DLPACK_DLPACK_H_) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

// ---- What all of Tilewright's libraries share ----

#ifndef TW_INTERFACE_VERSION
#define TW_INTERFACE_VERSION 1

#ifndef DLPACK_DLPACK_H_  // DLPack's tensor. To use a dlpack.h that lies elsewhere, include it before this file.
typedef enum { kDLCPU = 1, kDLCUDA = 2 } DLDeviceType;
enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLComplex = 5, kDLBool = 6 };
typedef struct {
  DLDeviceType device_type;
  int32_t device_id;
} DLDevice;
typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} DLDataType;
typedef struct {
  void *data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t *shape;
  int64_t *strides;  // In elements. NULL stands for row-major.
  uint64_t byte_offset;
} DLTensor;
#endif

typedef enum {
  TW_OK = 0,
  TW_INVALID_ARGUMENT = 1,  // The call has had no effect.
  TW_INVALID_WEIGHTS = 2,   // The file cannot be read, is damaged, or belongs to another library.
  TW_NO_DRIVER = 3,         // NVIDIA's driver is missing or too old.
  TW_WRONG_DEVICE = 4,      // There is no such GPU, or the code was not built for this GPU or CPU.
  TW_OUT_OF_MEMORY = 5,
  TW_KERNEL_FAULT = 6,  // A kernel failed an assertion. On a GPU, the process then loses its CUDA context.
  TW_DRIVER_ERROR = 7,
} tw_status;

// An extent is `min` plus a multiple of `step`, up to `max`. Axes of one `name` are equal. A fixed one's is empty.
typedef struct {
  const char *name;
  int64_t min, max, step;
} tw_axis;

typedef struct {
  const char *name;
  DLDataType dtype;
  int32_t ndim;  // Of an output whose rank depends on the inputs, the greatest.
  const tw_axis *axes;
  int32_t is_updated;  // A run changes this input in place, or the context's own copy of this weight.
} tw_tensor_info;

typedef struct {
  int32_t interface_version;
  DLDeviceType device_type;
  const char *target;  // Such as "sm_90a" or "x86_64".
  size_t input_count, output_count, weight_count;
  const tw_tensor_info *inputs, *outputs, *weights;
} tw_signature;

// Of a tensor with no gaps, as every output is.
static inline size_t tw_tensor_bytes(const DLTensor *tensor) {
  size_t bytes = tensor->dtype.bits / 8u;
  for (int32_t axis = 0; axis < tensor->ndim; ++axis) bytes *= (size_t)tensor->shape[axis];
  return bytes;
}

#elif TW_INTERFACE_VERSION != 1
#error "headers of two versions of Tilewright's interface cannot be included in one file"
#endif

// ---- This library ----

typedef struct NAME_model NAME_model;      // The weights and the code. Any number of threads may share it.
typedef struct NAME_context NAME_context;  // What a run changes. One thread at a time may use it.

// Of this thread's latest call. It is empty after a success.
const char *NAME_last_error(void);

// Lists the inputs, the outputs and the weights. It needs no model and no GPU.
tw_status NAME_describe(const tw_signature **signature);

// Pass TW_INTERFACE_VERSION. `device` is the number of a GPU, or 0 for the CPU.
tw_status NAME_load(int interface_version, const char *weights_path, int device, NAME_model **model);

// A context starts with the state that the model has now. On the CPU it runs on `threads`, or with 0 on all cores.
tw_status NAME_create_context(NAME_model *model, int threads, NAME_context **context);

// Gives the context the model's state again.
tw_status NAME_reset_context(NAME_context *context);

// Reads the inputs' `ndim` and `shape`. Sets each output's `device`, `ndim` and `dtype`, and fills the arrays that its
// `shape` and, unless that is NULL, its `strides` point to. `workspace_bytes` may be NULL.
tw_status NAME_output_shapes(const NAME_model *model, const DLTensor *inputs, size_t input_count, DLTensor *outputs,
    size_t output_count, size_t *workspace_bytes);

// On a GPU it returns once the work is queued on `stream`, which is a CUstream or a cudaStream_t, and tensors must
// start at multiples of 16 bytes. With a `workspace` of NULL, the context keeps one of its own.
tw_status NAME_run(NAME_context *context, const DLTensor *inputs, size_t input_count, const DLTensor *outputs,
    size_t output_count, void *workspace, size_t workspace_bytes, void *stream);

// Copies `value` over a weight, for all contexts, between their runs. In the host's memory it may have any strides.
// One that `is_updated` reaches a context only when that is created or reset.
tw_status NAME_set_weight(NAME_model *model, const char *name, const DLTensor *value);

// Both take NULL, and wait for work that is still queued. A model's memory lasts until its last context is freed.
tw_status NAME_free_context(NAME_context *context);
tw_status NAME_free(NAME_model *model);

#ifdef __cplusplus
}
#endif
#endif
