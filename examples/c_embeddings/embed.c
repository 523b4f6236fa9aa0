// Embeds sentences with MiniLM on the CPU. Each line of the input has one sentence's token ids, and each line of the
// output its embedding. A blank line ends a batch. How alike each sentence is to the batch's first goes to stderr.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "minilm.h"

enum { MOST_SENTENCES = 64, MOST_TOKENS = 256 };

typedef struct {
  int64_t count, lengths[MOST_SENTENCES], tokens[MOST_SENTENCES][MOST_TOKENS];
} Batch;

static void stop(const char *message) {
  fprintf(stderr, "error: %s\n", message);
  exit(1);
}

static void check(tw_status status) {
  if (status != TW_OK) stop(minilm_last_error());
}

// Returns 0 at the end of the input.
static int read_batch(Batch *batch) {
  char line[16 * MOST_TOKENS];
  for (batch->count = 0; batch->count < MOST_SENTENCES && fgets(line, sizeof line, stdin);) {
    int64_t length = 0;
    for (char *word = strtok(line, " \t\r\n"), *end; word; word = strtok(NULL, " \t\r\n")) {
      if (length == MOST_TOKENS) stop("a sentence has too many tokens");
      batch->tokens[batch->count][length++] = strtoll(word, &end, 10);
      if (*end) stop("the input must be token ids");
    }
    if (length) batch->lengths[batch->count++] = length;
    else if (batch->count) break;
  }
  return batch->count > 0;
}

static void embed(minilm_model *model, minilm_context *context, const Batch *batch) {
  static int64_t ids[MOST_SENTENCES * MOST_TOKENS], mask[MOST_SENTENCES * MOST_TOKENS];
  int64_t shape[2] = {batch->count, 0}, output_shape[2];
  for (int row = 0; row < batch->count; ++row)
    if (batch->lengths[row] > shape[1]) shape[1] = batch->lengths[row];
  for (int row = 0, at = 0; row < batch->count; ++row)
    for (int k = 0; k < shape[1]; ++k, ++at) {
      mask[at] = k < batch->lengths[row];
      ids[at] = mask[at] ? batch->tokens[row][k] : 0;
    }

  const DLTensor inputs[] = {
      {.data = ids, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLInt, 64, 1}, .shape = shape},
      {.data = mask, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLInt, 64, 1}, .shape = shape},
  };
  DLTensor output = {.shape = output_shape};
  check(minilm_output_shapes(model, inputs, 2, &output, 1, NULL));
  float *embeddings = output.data = malloc(tw_tensor_bytes(&output));
  check(minilm_run(context, inputs, 2, &output, 1, NULL, 0, NULL));

  const int64_t width = output_shape[1];
  for (int row = 0; row < batch->count; ++row) {
    float cosine = 0;
    for (int k = 0; k < width; ++k) {
      printf("%.9g%c", embeddings[row * width + k], k + 1 < width ? ' ' : '\n');
      cosine += embeddings[row * width + k] * embeddings[k];
    }
    fprintf(stderr, "sentence %d: cosine %.3f with the first\n", row + 1, cosine);
  }
  free(embeddings);
}

int main(int count, char **arguments) {
  static Batch batch;
  minilm_model *model;
  minilm_context *context;
  check(minilm_load(TW_INTERFACE_VERSION, count > 1 ? arguments[1] : "minilm/minilm.safetensors", 0, &model));
  check(minilm_create_context(model, 0, &context));
  while (read_batch(&batch)) embed(model, context, &batch);
  check(minilm_free_context(context));
  check(minilm_free(model));
  return 0;
}
