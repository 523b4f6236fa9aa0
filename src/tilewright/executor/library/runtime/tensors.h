// Checks the caller's tensors. No element is read.
#pragma once
#include "device.h"

enum { WORKSPACE_ALIGNMENT = 16 };

// What a tensor must be. `role` is "input", "output" or "weight".
typedef struct {
  const char *role, *name;
  DLDataType dtype;
  int ndim;
  int64_t shape[TW_RANK + 1], strides[TW_RANK + 1];
} tw_form;

static tw_text dtype_text(DLDataType dtype) {
  static const char *const kinds[] = {"int", "uint", "float", NULL, "bfloat", "complex", "bool"};
  tw_text text = {""};
  if (dtype.code < sizeof kinds / sizeof *kinds && kinds[dtype.code])
    append(&text, "%s%d", kinds[dtype.code], dtype.bits);
  else append(&text, "(code %d, %d bits)", dtype.code, dtype.bits);
  if (dtype.lanes != 1) append(&text, " in %d lanes", dtype.lanes);
  return text;
}

static tw_text device_text(DLDevice device) {
  tw_text text = {""};
  if (device.device_type == kDLCPU) append(&text, "the CPU");
  else if (device.device_type == kDLCUDA) append(&text, "GPU %d", device.device_id);
  else append(&text, "a device of type %d", (int)device.device_type);
  return text;
}

// Of the run's tensor number `k`, counting the inputs and then the outputs.
static tw_form form_of(const tw_instance *instance, size_t k) {
  const tw_layout *layout = &instance->plan->tensors[k];
  const size_t inputs = SIGNATURE.input_count;
  const tw_tensor_info *info = k < inputs ? &SIGNATURE.inputs[k] : &SIGNATURE.outputs[k - inputs];
  tw_form form = {k < inputs ? "input" : "output", info->name, layout->dtype, layout->ndim, {0}, {0}};
  for (int axis = 0; axis < form.ndim; ++axis) {
    form.shape[axis] = instance->values[layout->shape[axis]];
    form.strides[axis] = instance->values[layout->strides[axis]];
  }
  return form;
}

static bool is_empty(const tw_form *form) {
  for (int axis = 0; axis < form->ndim; ++axis)
    if (!form->shape[axis]) return true;
  return false;
}

static char *start_of(const DLTensor *tensor) { return (char *)((uintptr_t)tensor->data + tensor->byte_offset); }

// The tensor's shape must have been checked.
static void find_strides(const DLTensor *tensor, int64_t *strides) {
  int64_t dense = 1;
  for (int axis = tensor->ndim; axis--; dense *= MAX(tensor->shape[axis], 1))
    strides[axis] = tensor->strides ? tensor->strides[axis] : dense;
}

static tw_status check_elements(const DLTensor *tensor, const tw_form *form) {
  const char *role = form->role, *name = form->name;
  if (memcmp(&tensor->dtype, &form->dtype, sizeof form->dtype))
    return REFUSE("%s `%s` has dtype %s, but must have %s", role, name, dtype_text(tensor->dtype).chars,
                  dtype_text(form->dtype).chars);
  if (tensor->ndim != form->ndim)
    return REFUSE("%s `%s` has rank %d, but must have rank %d", role, name, tensor->ndim, form->ndim);
  if (form->ndim && !tensor->shape) return REFUSE("the shape of %s `%s` is a null pointer", role, name);
  if (form->ndim && memcmp(tensor->shape, form->shape, form->ndim * sizeof *form->shape))
    return REFUSE("%s `%s` has shape %s, but must have %s", role, name, tuple_text(tensor->shape, form->ndim).chars,
                  tuple_text(form->shape, form->ndim).chars);
  if (!tensor->data && !is_empty(form)) return REFUSE("the data of %s `%s` is a null pointer", role, name);
  return TW_OK;
}

static tw_status check_placement(const DLTensor *tensor, const tw_form *form, DLDevice device) {
  const char *role = form->role, *name = form->name;
  if (tensor->device.device_type != device.device_type ||
      (device.device_type != kDLCPU && tensor->device.device_id != device.device_id))
    return REFUSE("%s `%s` is on %s, but the model is on %s", role, name, device_text(tensor->device).chars,
                  device_text(device).chars);
  if (is_empty(form)) return TW_OK;
  int64_t strides[TW_RANK + 1];
  find_strides(tensor, strides);
  for (int axis = 0; axis < form->ndim; ++axis)
    if (form->shape[axis] > 1 && strides[axis] != form->strides[axis])
      return REFUSE("%s `%s` has strides %s, but must have %s", role, name, tuple_text(strides, form->ndim).chars,
                    tuple_text(form->strides, form->ndim).chars);
  return TW_OK;
}

static tw_text label_of(const tw_instance *instance, int address) {
  tw_text text = {""};
  if (address == WORKSPACE) {
    append(&text, "the workspace");
  } else {
    const tw_form form = form_of(instance, address - 1);
    append(&text, "%s `%s`", form.role, form.name);
  }
  return text;
}

// Of the workspace, the inputs and the outputs. Kernels take them to be apart, which matters once one is written.
static tw_status check_addresses(const tw_device *device, const tw_instance *instance, char *const *addresses) {
  uintptr_t ends[TW_ENDS];
  bool is_written[TW_ENDS];
  for (int k = 0; k < TW_ENDS; ++k) {
    const tw_layout *layout = k == WORKSPACE ? NULL : &instance->plan->tensors[k - 1];
    const int64_t bytes = instance->values[layout ? layout->bytes : instance->plan->workspace_bytes];
    const int alignment = layout ? MAX(TENSOR_ALIGNMENT, layout->dtype.bits / 8) : WORKSPACE_ALIGNMENT;
    const uintptr_t start = (uintptr_t)addresses[k];
    ends[k] = bytes ? start + bytes : 0, is_written[k] = !layout || layout->is_written;
    if (!bytes) continue;
    if (start % alignment)
      return REFUSE("%s must start at a multiple of %d bytes", label_of(instance, k).chars, alignment);
    if (ends[k] < start || !holds(device, addresses[k]) || !holds(device, (char *)(ends[k] - 1)))
      return REFUSE("%s does not lie in the memory of the model's device", label_of(instance, k).chars);
    for (int other = 0; other < k; ++other)
      if ((is_written[k] || is_written[other]) && start < ends[other] && (uintptr_t)addresses[other] < ends[k])
        return REFUSE("%s overlaps %s", label_of(instance, k).chars, label_of(instance, other).chars);
  }
  return TW_OK;
}
