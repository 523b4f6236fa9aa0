// Drives a CPU library whose inputs are int64 matrices of one shape, for a sanitizer to watch. It is built in the
// library's source folder. The arguments are the weights, and the rounds of fuzzing for tensors and for the file.
#undef NDEBUG
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config.h"
#include "interface.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define PICK(array) (array)[rand() % COUNT(array)]
enum { MOST = 4, SHAPES = 3, WORKERS = 3 };

typedef struct {
  DLTensor tensors[MOST];
  int64_t shapes[MOST][MOST];
  size_t workspace_bytes;
} Call;

static const tw_signature *signature;
static TW_PUBLIC(model) *model;
static size_t inputs, outputs;
static Call wanted[SHAPES];

// Each tensor has just the bytes that it needs.
static void prepare(Call *call, int64_t batch, int64_t length) {
  for (size_t k = 0; k < inputs + outputs; ++k) {
    call->shapes[k][0] = batch, call->shapes[k][1] = length;
    call->tensors[k] = (DLTensor){.device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLInt, 64, 1}, .shape = call->shapes[k]};
  }
  assert(
      !TW_PUBLIC(output_shapes)(model, call->tensors, inputs, call->tensors + inputs, outputs, &call->workspace_bytes));
  for (size_t k = 0; k < inputs + outputs; ++k) {
    int64_t *data = call->tensors[k].data = malloc(tw_tensor_bytes(&call->tensors[k]));
    for (int64_t j = 0; k < inputs && j < batch * length; ++j) data[j] = k ? 1 : 7 * j % 40;
  }
}

static void discard(Call *call) {
  for (size_t k = 0; k < inputs + outputs; ++k) free(call->tensors[k].data);
}

static tw_status run(TW_PUBLIC(context) *context, const DLTensor *tensors, void *workspace, size_t bytes) {
  const tw_status status = TW_PUBLIC(run)(context, tensors, inputs, tensors + inputs, outputs, workspace, bytes, NULL);
  assert(!status == !*TW_PUBLIC(last_error)());
  return status;
}

static void check_shape(TW_PUBLIC(context) *context, int number, int supplies_workspace) {
  Call call;
  prepare(&call, wanted[number].shapes[0][0], wanted[number].shapes[0][1]);
  void *workspace = supplies_workspace ? malloc(call.workspace_bytes) : NULL;
  assert(!TW_PUBLIC(reset_context)(context) && !run(context, call.tensors, workspace, call.workspace_bytes));
  for (size_t k = inputs; k < inputs + outputs; ++k)
    assert(!memcmp(call.tensors[k].data, wanted[number].tensors[k].data, tw_tensor_bytes(&call.tensors[k])));
  free(workspace), discard(&call);
}

static void *work(void *first) {
  TW_PUBLIC(context) *context;
  assert(!TW_PUBLIC(create_context)(model, 2, &context));
  for (int k = 0; k < SHAPES; ++k) check_shape(context, ((size_t)first + k) % SHAPES, k % 2);
  assert(!TW_PUBLIC(free_context)(context));
  return NULL;
}

// Gives a vector the same elements every time, so that runs meanwhile have one right result.
static void set_a_weight(void) {
  const tw_tensor_info *info = signature->weights;
  while (info->ndim != 1 || info->is_updated) ++info;
  float half = 0.5;
  int64_t length = info->axes[0].min, stride = 0;
  assert(
      !TW_PUBLIC(set_weight)(model, info->name, &(DLTensor){&half, {kDLCPU, 0}, 1, info->dtype, &length, &stride, 0}));
}

// Each round spoils one field, which must be refused.
static void fuzz_tensors(TW_PUBLIC(context) *context, int rounds) {
  static const int64_t wild[] = {-1, 0, INT64_MIN, INT64_MAX, 1 << 20, 1LL << 31, 1LL << 32, 1LL << 36, -(1LL << 40)};
  while (rounds--) {
    Call call;
    prepare(&call, 2 + rand() % 3, 2 + rand() % 9);
    DLTensor tensors[MOST];
    memcpy(tensors, call.tensors, sizeof tensors);
    DLTensor *tensor = &tensors[rand() % (inputs + outputs)];
    int64_t strides[MOST] = {PICK(wild), PICK(wild), PICK(wild), PICK(wild)};
    switch (rand() % 9) {
      case 0: tensor->ndim ^= 1u << rand() % 32; break;
      case 1: ((uint8_t *)&tensor->dtype)[rand() % 4] ^= 1 + rand() % 255; break;
      case 2: tensor->device.device_type ^= 1 + rand() % 20; break;
      case 3: tensor->shape[rand() % tensor->ndim] = PICK(wild); break;
      case 4: tensor->strides = strides; break;
      case 5: tensor->shape = NULL; break;
      case 6: tensor->data = NULL; break;
      case 7: tensor->byte_offset = 1 + rand() % 3; break;
      case 8: for (size_t k = 0; k < inputs; ++k) tensors[k].shape[0] = strides[0], tensors[k].shape[1] = strides[1];
    }
    assert(run(context, tensors, NULL, 0) == TW_INVALID_ARGUMENT);
    discard(&call);
  }
}

// Each round changes a byte or the length, which must be noticed.
static void fuzz_file(const char *path, int rounds) {
  static char content[1 << 20];
  FILE *file = fopen(path, "rb");
  const size_t bytes = fread(content, 1, sizeof content, file);
  fclose(file);
  while (rounds--) {
    const size_t at = rand() % (rounds % 2 ? 400 : bytes), length = rounds % 5 ? bytes : rand() % (2 * bytes);
    const char change = length == bytes ? 1 + rand() % 255 : 0;
    content[at] ^= change;
    assert((file = fopen("fuzzed", "wb")) && fwrite(content, 1, length, file) == length && !fclose(file));
    content[at] ^= change;
    TW_PUBLIC(model) *loaded;
    assert(TW_PUBLIC(load)(TW_INTERFACE_VERSION, "fuzzed", 0, &loaded) == TW_INVALID_WEIGHTS && !loaded);
  }
}

int main(int count, char **arguments) {
  TW_PUBLIC(context) *context;
  assert(!TW_PUBLIC(describe)(&signature) && !TW_PUBLIC(load)(TW_INTERFACE_VERSION, arguments[1], 0, &model));
  assert(!TW_PUBLIC(create_context)(model, 1, &context));
  inputs = signature->input_count, outputs = signature->output_count;
  set_a_weight();
  for (int k = 0; k < SHAPES; ++k) {
    prepare(&wanted[k], signature->inputs[0].axes[0].min + k, 7 - 2 * k);
    assert(!TW_PUBLIC(reset_context)(context) && !run(context, wanted[k].tensors, NULL, 0));
  }
  pthread_t workers[WORKERS];
  for (size_t k = 0; k < WORKERS; ++k) assert(!pthread_create(&workers[k], NULL, work, (void *)k));
  for (int k = 0; k < 5; ++k) check_shape(context, SHAPES - 1, 0), set_a_weight();
  for (size_t k = 0; k < WORKERS; ++k) pthread_join(workers[k], NULL);
  fuzz_tensors(context, atoi(arguments[2]));
  fuzz_file(arguments[1], atoi(arguments[3]));
  check_shape(context, 0, 0);
  for (int k = 0; k < SHAPES; ++k) discard(&wanted[k]);
  assert(!TW_PUBLIC(free)(model) && !TW_PUBLIC(free_context)(context));
  return 0;
}
