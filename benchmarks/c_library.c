// The C side of c_library.py: runs the GPU library `model` on the cases that it reads, and times it.
//
// Standard input has, for each case and input, the extents and then the strides. CASE.K holds the memory of tensor K,
// counting the inputs and then the outputs. The argument is the time at which the process was started.
#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "model.h"

enum { MOST = 16, ROUNDS = 9, CALLS = 8 };

#define CHECK(call) ((call) ? (fprintf(stderr, "%s failed: %s\n", #call, model_last_error()), exit(1)) : (void)0)
#define CUDA(name, ...) CHECK(((int (*)())dlsym(driver, #name))(__VA_ARGS__))

static void *driver, *stream;
static model_context *context;
static size_t inputs, outputs;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static char *stored(int number, size_t tensor, size_t bytes) {
  char path[64], *content = malloc(bytes);
  snprintf(path, sizeof path, "%d.%zu", number, tensor);
  FILE *file = fopen(path, "rb");
  CHECK(!file || fread(content, 1, bytes, file) != bytes || fclose(file));
  return content;
}

// Gives the tensors memory of their own, with the inputs in it.
static void place(int number, DLTensor *tensors) {
  for (size_t k = 0; k < inputs + outputs; ++k) {
    const size_t bytes = tw_tensor_bytes(&tensors[k]);
    CUDA(cuMemAlloc_v2, &tensors[k].data, bytes);
    if (k < inputs) CUDA(cuMemcpyHtoD_v2, tensors[k].data, stored(number, k, bytes), bytes);
  }
  CUDA(cuCtxSynchronize);
}

static void run(const DLTensor *tensors) {
  CHECK(model_run(context, tensors, inputs, tensors + inputs, outputs, NULL, 0, stream));
}

// Also spoils the outputs, so that the next run must write them again.
static void compare(int number, const DLTensor *tensors) {
  CUDA(cuStreamSynchronize, stream);
  for (size_t k = inputs; k < inputs + outputs; ++k) {
    const size_t bytes = tw_tensor_bytes(&tensors[k]);
    char *found = malloc(bytes), *wanted = stored(number, k, bytes);
    CUDA(cuMemcpyDtoH_v2, found, tensors[k].data, bytes);
    CHECK(memcmp(found, wanted, bytes));
    CUDA(cuMemsetD8_v2, tensors[k].data, 255, bytes);
    free(found), free(wanted);
  }
  CUDA(cuCtxSynchronize);
}

static int ascending(const void *a, const void *b) {
  return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

// Medians over rounds of calls that are queued back to back, on the two sets of tensors in turn.
static void time_calls(const DLTensor *even, const DLTensor *odd) {
  double host[ROUNDS], whole[ROUNDS];
  for (int round = 0; round < ROUNDS; ++round) {
    const double start = now();
    for (int call = 0; call < CALLS; ++call) run(call % 2 ? odd : even);
    host[round] = (now() - start) / CALLS;
    CUDA(cuStreamSynchronize, stream);
    whole[round] = (now() - start) / CALLS;
  }
  qsort(host, ROUNDS, sizeof *host, ascending), qsort(whole, ROUNDS, sizeof *whole, ascending);
  printf("%.1f us, of which %.1f on the host", 1e6 * whole[ROUNDS / 2], 1e6 * host[ROUNDS / 2]);
}

int main(int count, char **arguments) {
  const double started = atof(arguments[1]);
  setvbuf(stdout, NULL, _IOLBF, 0);
  const tw_signature *signature;
  model_model *model;
  void *primary;
  CHECK(!(driver = dlopen("libcuda.so.1", RTLD_NOW)));
  CUDA(cuInit, 0);
  CUDA(cuDevicePrimaryCtxRetain, &primary, 0);
  CUDA(cuCtxSetCurrent, primary);
  CUDA(cuStreamCreate, &stream, 1);
  const double has_driver = now();
  CHECK(model_describe(&signature));
  CHECK(model_load(TW_INTERFACE_VERSION, "model.safetensors", 0, &model));
  CHECK(model_create_context(model, 0, &context));
  const double has_loaded = now();
  inputs = signature->input_count, outputs = signature->output_count;
  for (int number = 0; number < atoi(arguments[2]); ++number) {
    int64_t sizes[MOST][2][MOST];
    DLTensor tensors[MOST], others[MOST];
    for (size_t k = 0; k < inputs + outputs; ++k) {
      tensors[k] = (DLTensor){.device = {kDLCUDA, 0}, .shape = sizes[k][0], .strides = sizes[k][1]};
      if (k < inputs) tensors[k].dtype = signature->inputs[k].dtype, tensors[k].ndim = signature->inputs[k].ndim;
      for (int j = 0, rank = tensors[k].ndim; j < 2 * rank; ++j)
        CHECK(scanf("%" SCNd64, &sizes[k][j / rank][j % rank]) != 1);
    }
    CHECK(model_output_shapes(model, tensors, inputs, tensors + inputs, outputs, NULL));
    memcpy(others, tensors, sizeof tensors);
    place(number, tensors), run(tensors), compare(number, tensors);
    if (number == 0)
      printf("C: first result at %.2f s (the driver is up at %.2f s, and the weights at %.2f s)\n", now() - started,
             has_driver - started, has_loaded - started);
    place(number, others);
    printf("C, case %d: ", number);
    time_calls(tensors, tensors), compare(number, tensors);
    printf("; if the tensors move, ");
    time_calls(others, tensors), compare(number, tensors), compare(number, others);
    printf("; the engine's bits\n");
  }
  return 0;
}
