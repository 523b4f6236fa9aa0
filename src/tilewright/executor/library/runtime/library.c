// The functions of interface.h. The runtime is one translation unit whose other names are all static, so that any
// number of models can be linked into one program.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include "description.h"
#if TW_CUDA
#include "cuda_launch.h"
#else
#include "cpu.h"
#endif
#include "weights.h"

// A context keeps the latest shapes up to these limits. A step of a CUDA graph takes the driver a few kilobytes.
enum { MOST_INSTANCES = 1024, MOST_KEPT_STEPS = 1 << 15 };

// Runs hold `weights_lock` for reading. Each context is one of the `owners`.
typedef struct TW_PUBLIC(model) {
  tw_device device;
  DLDevice place;
  char *weights;
  pthread_rwlock_t weights_lock;
  atomic_int owners;
} tw_model;

typedef struct TW_PUBLIC(context) {
  tw_model *model;
  tw_queue queue;
  atomic_bool is_in_use;
  char *state, *workspace;
  int64_t workspace_bytes;
  tw_instance *latest;
  char *addresses[];
} tw_context;

static tw_status finish(tw_status status) {
  if (status == TW_OK) message.chars[0] = 0;
  return status;
}

// Sets `status` to that of `call`, which is made on the model's device.
#define ON_DEVICE(status, model, call)                             \
  do {                                                             \
    tw_visit visit;                                                \
    if (((status) = enter(&(model)->device, &visit)) == TW_OK) {   \
      (status) = (call);                                           \
      leave(&(model)->device, &visit);                             \
    }                                                              \
  } while (0)

const char *TW_PUBLIC(last_error)(void) { return message.chars; }

tw_status TW_PUBLIC(describe)(const tw_signature **signature) {
  REQUIRE(signature);
  *signature = &SIGNATURE;
  return finish(TW_OK);
}

// ---- Models ----

static tw_status release_weights(tw_model *model) {
  release(&model->device, model->weights);
  return TW_OK;
}

static tw_status disown(tw_model *model) {
  if (--model->owners) return TW_OK;
  tw_status status = TW_OK;
  if (model->weights) ON_DEVICE(status, model, release_weights(model));
  close_device(&model->device);
  pthread_rwlock_destroy(&model->weights_lock);
  free(model);
  return status;
}

static tw_status fill_weights(tw_model *model, const char *path, int file) {
  TRY(allocate(&model->device, LIBRARY.weight_bytes, "weights", &model->weights));
  return read_weights(&model->device, path, file, model->weights);
}

static tw_status load_from(const char *path, int file, int ordinal, tw_model **loaded) {
  tw_model *model = calloc(1, sizeof *model);
  if (!model) return no_host_memory();
  model->owners = 1;
  model->place = (DLDevice){SIGNATURE.device_type, ordinal};
  pthread_rwlockattr_t fairness;
  pthread_rwlockattr_init(&fairness);
#ifdef __GLIBC__  // Otherwise runs that overlap would keep a new weight waiting for ever.
  pthread_rwlockattr_setkind_np(&fairness, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
#endif
  pthread_rwlock_init(&model->weights_lock, &fairness);
  pthread_rwlockattr_destroy(&fairness);
  tw_status status = open_device(&model->device, ordinal);
  if (status == TW_OK) ON_DEVICE(status, model, fill_weights(model, path, file));
  if (status == TW_OK) *loaded = model;
  else disown(model);
  return status;
}

tw_status TW_PUBLIC(load)(int interface_version, const char *weights_path, int device, tw_model **model) {
  if (interface_version != TW_INTERFACE_VERSION)
    return REFUSE("the library has version %d of the interface, not %d", TW_INTERFACE_VERSION, interface_version);
  REQUIRE(model);
  *model = NULL;
  REQUIRE(weights_path);
  int file;
  tw_status status = open_weights(weights_path, &file);
  if (status == TW_OK) status = load_from(weights_path, file, device, model);
  if (file >= 0) close(file);
  return finish(status);
}

tw_status TW_PUBLIC(set_weight)(tw_model *model, const char *name, const DLTensor *value) {
  REQUIRE(model);
  REQUIRE(name);
  REQUIRE(value);
  tw_status status;
  pthread_rwlock_wrlock(&model->weights_lock);
  ON_DEVICE(status, model, replace_weight(&model->device, model->place, model->weights, name, value));
  pthread_rwlock_unlock(&model->weights_lock);
  return finish(status);
}

tw_status TW_PUBLIC(free)(tw_model *model) { return finish(model ? disown(model) : TW_OK); }

// ---- Contexts ----

// As ON_DEVICE, with the context to itself and the weights held still.
#define IN_CONTEXT(status, context, call)                                                                \
  do {                                                                                                   \
    if (atomic_exchange(&(context)->is_in_use, true))                                                    \
      return REFUSE("another thread is using the context; give each thread one of its own");             \
    pthread_rwlock_rdlock(&(context)->model->weights_lock);                                              \
    ON_DEVICE(status, (context)->model, call);                                                           \
    pthread_rwlock_unlock(&(context)->model->weights_lock);                                              \
    (context)->is_in_use = false;                                                                        \
  } while (0)

static tw_status reset_state(tw_context *context) {
  TRY(wait_for_queue(&context->queue));
  for (int k = 0; k < LIBRARY.buffer_count; ++k) {
    const tw_buffer *buffer = &LIBRARY.buffers[k];
    char *shared = context->model->weights + buffer->offset, **own = &context->addresses[TW_ENDS + k];
    *own = buffer->state_offset == SHARED ? shared : context->state + buffer->state_offset;
    if (*own != shared) TRY(copy(&context->model->device, *own, shared, buffer->bytes));
  }
  return TW_OK;
}

static tw_status open_parts(tw_context *context, int threads) {
  tw_device *device = &context->model->device;
  TRY(open_queue(&context->queue, device, threads));
  if (LIBRARY.state_bytes) TRY(allocate(device, LIBRARY.state_bytes, "state", &context->state));
  return reset_state(context);
}

static void drop_instances(tw_context *context, tw_instance **first) {
  for (tw_instance *instance; (instance = *first); free(instance)) {
    *first = instance->older;
    drop_graph(&context->queue, instance);
    clear_instance(instance);
  }
}

static tw_status close_parts(tw_context *context) {
  const tw_status status = wait_for_queue(&context->queue);
  drop_instances(context, &context->latest);
  release(&context->model->device, context->workspace);
  release(&context->model->device, context->state);
  close_queue(&context->queue);
  return status;
}

tw_status TW_PUBLIC(free_context)(tw_context *context) {
  if (!context) return finish(TW_OK);
  tw_status status;
  IN_CONTEXT(status, context, close_parts(context));
  const tw_status last = disown(context->model);
  free(context);
  return finish(status ? status : last);
}

tw_status TW_PUBLIC(create_context)(tw_model *model, int threads, tw_context **context) {
  REQUIRE(context);
  *context = NULL;
  REQUIRE(model);
  if (threads < 0) return REFUSE("a context cannot have %d threads", threads);
  tw_context *made = calloc(1, sizeof *made + (TW_ENDS + LIBRARY.buffer_count) * sizeof *made->addresses);
  if (!made) return no_host_memory();
  made->model = model, ++model->owners;
  tw_status status;
  IN_CONTEXT(status, made, open_parts(made, threads));
  if (status == TW_OK) {
    *context = made;
    return finish(TW_OK);
  }
  const tw_text cause = message;
  TW_PUBLIC(free_context)(made);
  message = cause;
  return status;
}

tw_status TW_PUBLIC(reset_context)(tw_context *context) {
  REQUIRE(context);
  tw_status status;
  IN_CONTEXT(status, context, reset_state(context));
  return finish(status);
}

// ---- Shapes and runs ----

static tw_status check_output_count(const DLTensor *outputs, size_t count) {
  if (count != SIGNATURE.output_count)
    return REFUSE("the model has %zu outputs, not %zu", SIGNATURE.output_count, count);
  if (count) REQUIRE(outputs);
  return TW_OK;
}

static tw_status describe_outputs(const tw_model *model, const tw_instance *instance, DLTensor *outputs) {
  for (size_t k = 0; k < SIGNATURE.output_count; ++k)
    if (SIGNATURE.outputs[k].ndim && !outputs[k].shape)
      return REFUSE("the shape of output `%s` is a null pointer", SIGNATURE.outputs[k].name);
  for (size_t k = 0; k < SIGNATURE.output_count; ++k) {
    const tw_form form = form_of(instance, SIGNATURE.input_count + k);
    outputs[k].device = model->place, outputs[k].dtype = form.dtype, outputs[k].ndim = form.ndim;
    for (int axis = 0; axis < form.ndim; ++axis) {
      outputs[k].shape[axis] = form.shape[axis];
      if (outputs[k].strides) outputs[k].strides[axis] = form.strides[axis];
    }
  }
  return TW_OK;
}

tw_status TW_PUBLIC(output_shapes)(const tw_model *model, const DLTensor *inputs, size_t input_count, DLTensor *outputs,
                                   size_t output_count, size_t *workspace_bytes) {
  REQUIRE(model);
  tw_instance instance = {0};
  TRY(read_extents(inputs, input_count, instance.extents));
  TRY(check_output_count(outputs, output_count));
  tw_status status = evaluate_instance(&instance);
  if (status == TW_OK) status = describe_outputs(model, &instance, outputs);
  if (status == TW_OK && workspace_bytes) *workspace_bytes = instance.values[instance.plan->workspace_bytes];
  clear_instance(&instance);
  return finish(status);
}

// Makes the instance for these extents the context's latest.
static tw_status find_instance(tw_context *context, const int64_t *extents) {
  tw_instance **link = &context->latest;
  while (*link && memcmp((*link)->extents, extents, sizeof (*link)->extents)) link = &(*link)->older;
  tw_instance *found = *link;
  if (found) {
    *link = found->older;
  } else {
    if (!(found = calloc(1, sizeof *found))) return no_host_memory();
    memcpy(found->extents, extents, sizeof found->extents);
    const tw_status status = evaluate_instance(found);
    if (status != TW_OK) {
      drop_instances(context, &found);
      return status;
    }
    link = &context->latest;
    for (int count = 1, steps = 0; *link && count < MOST_INSTANCES && steps < MOST_KEPT_STEPS; ++count)
      steps += (*link)->step_count, link = &(*link)->older;
    drop_instances(context, link);
  }
  found->older = context->latest, context->latest = found;
  return TW_OK;
}

// It grows by half at least, so that ever larger shapes seldom wait.
static tw_status reserve_workspace(tw_context *context, int64_t bytes) {
  const tw_device *device = &context->model->device;
  if (bytes <= context->workspace_bytes) return TW_OK;
  const int64_t ample = context->workspace_bytes + context->workspace_bytes / 2;
  TRY(wait_for_queue(&context->queue));
  release(device, context->workspace);
  context->workspace = NULL, context->workspace_bytes = 0;
  if (ample > bytes && allocate(device, ample, "workspace", &context->workspace) == TW_OK) bytes = ample;
  else TRY(allocate(device, bytes, "workspace", &context->workspace));
  context->workspace_bytes = bytes;
  return TW_OK;
}

static tw_status run_tensors(tw_context *context, const int64_t *extents, const DLTensor *inputs,
                             const DLTensor *outputs, void *workspace, size_t workspace_bytes, void *stream) {
  TRY(find_instance(context, extents));
  tw_instance *instance = context->latest;
  char **addresses = context->addresses;
  for (size_t k = 0; k + 1 < TW_ENDS; ++k) {
    const DLTensor *tensor = k < SIGNATURE.input_count ? &inputs[k] : &outputs[k - SIGNATURE.input_count];
    const tw_form form = form_of(instance, k);
    TRY(check_elements(tensor, &form));
    TRY(check_placement(tensor, &form, context->model->place));
    addresses[1 + k] = start_of(tensor);
  }
  const int64_t needed = instance->values[instance->plan->workspace_bytes];
  bool captured;
  TRY(is_captured(&context->queue, stream, &captured));
  if (workspace && workspace_bytes < (uint64_t)needed)
    return fail(TW_OUT_OF_MEMORY, "the workspace has %zu bytes, but these shapes need %" PRId64, workspace_bytes,
                needed);
  if (!workspace && captured && needed)
    return REFUSE("a run on a stream that is being captured needs a workspace, since the context's own may move");
  if (!workspace) TRY(reserve_workspace(context, needed));
  addresses[WORKSPACE] = workspace ? workspace : context->workspace;
  if (!instance->is_checked || memcmp(instance->checked, addresses, sizeof instance->checked)) {
    TRY(check_addresses(&context->model->device, instance, addresses));
    memcpy(instance->checked, addresses, sizeof instance->checked);
    instance->is_checked = true;
  }
  return run_steps(&context->queue, instance, addresses, stream, captured);
}

tw_status TW_PUBLIC(run)(tw_context *context, const DLTensor *inputs, size_t input_count, const DLTensor *outputs,
                         size_t output_count, void *workspace, size_t workspace_bytes, void *stream) {
  REQUIRE(context);
  int64_t extents[TW_EXTENTS + 1] = {0};
  TRY(read_extents(inputs, input_count, extents));
  TRY(check_output_count(outputs, output_count));
  tw_status status;
  IN_CONTEXT(status, context, run_tensors(context, extents, inputs, outputs, workspace, workspace_bytes, stream));
  return finish(status);
}
