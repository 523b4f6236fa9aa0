// What the generated model.c gives the runtime, and the vocabulary that it is written in.
#pragma once
#include <stdbool.h>
#pragma GCC diagnostic ignored "-Wunused-parameter"  // Signatures are shared by all shapes and both devices.

#include "../config.h"
#pragma GCC visibility push(default)
#include "../interface.h"
#pragma GCC visibility pop

// ---- Kernels ----

#if TW_CUDA
enum { TW_MAP_RANK = 5 };

// The arguments of cuTensorMapEncodeTiled or cuTensorMapEncodeIm2col that no shape changes.
typedef struct {
  int type, rank, swizzle;
  uint32_t box[TW_MAP_RANK], steps[TW_MAP_RANK];
  bool is_im2col;
  int lower[TW_MAP_RANK - 2], upper[TW_MAP_RANK - 2];
} tw_tensor_map;

// An argument of the step, or with a `map` a descriptor of it.
typedef struct {
  int argument;
  const tw_tensor_map *map;
} tw_parameter;

// `geometry` finds the grid from the arguments, and after it each tensor map's extents and byte strides.
typedef struct {
  const char *name;
  bool (*geometry)(const int64_t *arguments, int64_t *values);
  unsigned threads, shared_bytes, lone_bytes, cluster;
  bool is_persistent, is_dependent, may_halve, is_cooperative;
  int parameter_count;
  const tw_parameter *parameters;
} tw_launch;

// The library's launches are numbered, and this kernel has those from `first_launch` on.
typedef struct {
  const void *cubin;
  int first_launch, launch_count;
} tw_kernel;

typedef struct {
  int major, minor;  // The compute capability.
  int release;       // The major version of the CUDA that compiled the kernels.
  unsigned shared_bytes;
  int launch_count;
  const tw_launch *launches;
} tw_code;

#define TW_CUBIN(symbol, path)                                                                              \
  __asm__(".pushsection .rodata\n.balign 64\n" #symbol ":\n.incbin \"" path "\"\n.byte 0\n.popsection"); \
  extern const char symbol[] __attribute__((visibility("hidden")))

#else
typedef struct {
  void (*run)(void (*work)(void *), void *data, unsigned threads, unsigned flags);
  int threads;
} tw_team;

// The step's arguments are followed by the addresses of `gemms`. `run` gives 0, or -1 for no memory, or a fault from 1.
typedef int tw_kernel_function(tw_team team, const int64_t *arguments);
typedef void (*tw_gemm_pointer)(void);
typedef struct {
  const char *name;
  tw_kernel_function *run;
  int gemm_count;
  const tw_gemm_pointer *gemms;
  const char *const *faults;
} tw_kernel;

typedef struct {
  const char *(*missing_feature)(void);
} tw_code;
#endif

// ---- Plans ----

// A run has one table of addresses: the workspace, the inputs, the outputs, and the buffers. A shape has one table of
// values. An operand is an address plus a value, or the value alone.
enum { SCALAR = -1, WORKSPACE = 0 };
typedef struct {
  int32_t address, value;
} tw_operand;

// A step with no kernel checks indices for `operator_name`. Its operands are the tensor, its elements' bytes, the least
// index, the end of the range, and each axis's extent and stride.
typedef struct {
  const tw_kernel *kernel;
  const char *operator_name;
  int operand_count;
  const tw_operand *operands;
} tw_step;

#define TW_STEP(kernel, operator_name, ...)                                                            \
  do {                                                                                                 \
    static const tw_operand operands[] = {__VA_ARGS__};                                                \
    static const tw_step step = {kernel, operator_name, sizeof operands / sizeof *operands, operands}; \
    steps[count++] = &step;                                                                            \
  } while (0)
#define LAUNCH(number, ...) TW_STEP(&kernels[number], NULL, __VA_ARGS__)
#define CHECK_RANGE(operator_name, ...) TW_STEP(NULL, operator_name, __VA_ARGS__)

// An input or an output. Its `bytes`, `shape` and `strides` are positions among the values.
typedef struct {
  DLDataType dtype;
  int32_t ndim, bytes;
  const int32_t *shape, *strides;
  bool is_written;
} tw_layout;

// Serves a region of shapes. `extents` has those of all inputs in turn. `evaluate` fails if a size overflows, and
// `choose` gives the number of steps, or -1 if these sizes need one that was not built.
typedef struct {
  bool (*serves)(const int64_t *extents);
  bool (*evaluate)(const int64_t *extents, int64_t *values);
  int (*choose)(const int64_t *values, const tw_step **steps);
  int value_count, most_steps;
  int32_t workspace_bytes;  // A position among the values.
  const tw_layout *tensors;
} tw_plan;

// Arithmetic on sizes. A function of them has a variable `fits`, which an overflow clears.
#define ADD(a, b) (fits &= !__builtin_add_overflow((int64_t)(a), (int64_t)(b), &checked), checked)
#define SUBTRACT(a, b) (fits &= !__builtin_sub_overflow((int64_t)(a), (int64_t)(b), &checked), checked)
#define MULTIPLY(a, b) (fits &= !__builtin_mul_overflow((int64_t)(a), (int64_t)(b), &checked), checked)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// Both round down. The arm of a choice that is not taken is evaluated too, so a division by zero gives zero.
static inline int64_t tw_modulo(int64_t a, int64_t b) {
  const int64_t rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
static inline int64_t tw_divide(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return b ? (int64_t)(0 - (uint64_t)a) : 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// ---- Weights ----

// It lies at `offset` in the model's memory. One that runs change also lies at `state_offset` in each context's.
typedef struct {
  const char *name;
  int64_t bytes, offset, state_offset;
} tw_buffer;
enum { SHARED = -1 };  // The `state_offset` of the others.

// A stretch of the weights file, which belongs at `offset` in a buffer. Those of the file's header have none.
typedef struct {
  int64_t file_offset, bytes;
  uint32_t crc32;
  int buffer;
  int64_t offset;
} tw_chunk;
enum { HEADER = -1 };

typedef struct {
  int buffer;
  const int64_t *strides;
} tw_weight;

typedef struct {
  tw_signature signature;
  int plan_count, kernel_count, buffer_count, chunk_count;
  const tw_plan *plans;  // The first that serves a shape is used.
  const tw_kernel *kernels;
  const tw_buffer *buffers;
  const tw_chunk *chunks;
  const tw_weight *weights;  // One for each of the signature's.
  int64_t file_bytes, chunk_bytes, weight_bytes, state_bytes;
  tw_code code;
} tw_description;

extern const tw_description TW_PUBLIC(description);
