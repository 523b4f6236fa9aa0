// Reads the weights file, and replaces weights.
//
// Nothing in the file is parsed. The library knows where each stretch lies and what its checksum is, the header's too.
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tensors.h"

enum { READERS = 4, CRC_SLICES = 16 };

typedef struct {
  const tw_device *device;
  const char *path;
  int file;
  char *memory;
  uint32_t crc_tables[CRC_SLICES][256];  // Table k is for a byte that k more follow.
  atomic_int next_chunk, status;
  tw_text message;  // That of the first failure.
} tw_reading;

static void fill_crc_tables(tw_reading *reading) {
  uint32_t(*tables)[256] = reading->crc_tables;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    tables[0][byte] = byte;
    for (int bit = 0; bit < 8; ++bit) tables[0][byte] = tables[0][byte] >> 1 ^ (tables[0][byte] & 1 ? 0xEDB88320 : 0);
  }
  for (int k = 1; k < CRC_SLICES; ++k)
    for (int byte = 0; byte < 256; ++byte)
      tables[k][byte] = tables[k - 1][byte] >> 8 ^ tables[0][tables[k - 1][byte] & 255];
}

// zlib's CRC-32.
static uint32_t crc32_of(const tw_reading *reading, const uint8_t *data, int64_t bytes) {
  uint32_t crc = ~0u;
  for (; bytes >= CRC_SLICES; bytes -= CRC_SLICES, data += CRC_SLICES) {
    uint32_t next = 0;
#pragma GCC unroll 16
    for (int k = CRC_SLICES - 1; k >= 0; --k)
      next ^= reading->crc_tables[CRC_SLICES - 1 - k][(data[k] ^ (k < 4 ? crc >> 8 * k : 0)) & 255];
    crc = next;
  }
  while (bytes--) crc = crc >> 8 ^ reading->crc_tables[0][(crc ^ *data++) & 255];
  return ~crc;
}

static tw_status unreadable(const char *path) { return fail(TW_INVALID_WEIGHTS, "%s cannot be read: %m", path); }

static tw_status read_chunk(const tw_reading *reading, const tw_chunk *chunk, uint8_t *staging) {
  for (int64_t done = 0; done < chunk->bytes;) {
    const ssize_t count = pread(reading->file, staging + done, chunk->bytes - done, chunk->file_offset + done);
    if (count < 0 && errno != EINTR) return unreadable(reading->path);
    if (count == 0) return fail(TW_INVALID_WEIGHTS, "%s was truncated while it was read", reading->path);
    done += MAX(count, 0);
  }
  const tw_buffer *buffer = chunk->buffer == HEADER ? NULL : &LIBRARY.buffers[chunk->buffer];
  if (crc32_of(reading, staging, chunk->bytes) != chunk->crc32)
    return fail(TW_INVALID_WEIGHTS, "%s is damaged, or is another library's: `%s` does not match its checksum",
                reading->path, buffer ? buffer->name : "the header");
  return buffer ? copy(reading->device, reading->memory + buffer->offset + chunk->offset, staging, chunk->bytes)
                : TW_OK;
}

static void *read_chunks(void *data) {
  tw_reading *reading = data;
  tw_visit visit;
  uint8_t *staging = malloc(LIBRARY.chunk_bytes);
  tw_status status = staging ? enter(reading->device, &visit) : no_host_memory();
  if (status == TW_OK) {
    for (int k; !status && !reading->status && (k = reading->next_chunk++) < LIBRARY.chunk_count;)
      status = read_chunk(reading, &LIBRARY.chunks[k], staging);
    leave(reading->device, &visit);
  }
  free(staging);
  int none = TW_OK;
  if (status && atomic_compare_exchange_strong(&reading->status, &none, status)) reading->message = message;
  return NULL;
}

// The caller closes `*file` if it is not negative.
static tw_status open_weights(const char *path, int *file) {
  struct stat about;
  if ((*file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) < 0 || fstat(*file, &about)) return unreadable(path);
  if (!S_ISREG(about.st_mode)) return fail(TW_INVALID_WEIGHTS, "%s is not a file", path);
  if (about.st_size != LIBRARY.file_bytes)
    return fail(TW_INVALID_WEIGHTS, "%s is %s, or is another library's: it has %" PRId64 " bytes, not %" PRId64, path,
                about.st_size < LIBRARY.file_bytes ? "truncated" : "damaged", (int64_t)about.st_size,
                LIBRARY.file_bytes);
  return TW_OK;
}

static tw_status read_weights(const tw_device *device, const char *path, int file, char *memory) {
  tw_reading reading = {.device = device, .path = path, .file = file, .memory = memory};
  fill_crc_tables(&reading);
  pthread_t helpers[READERS - 1];
  const int64_t wanted = MIN(READERS - 1, LIBRARY.file_bytes / LIBRARY.chunk_bytes);
  int count = 0;
  while (count < wanted && !pthread_create(&helpers[count], NULL, read_chunks, &reading)) ++count;
  read_chunks(&reading);
  while (count) pthread_join(helpers[--count], NULL);
  message = reading.message;
  return reading.status;
}

// ---- Replacing one ----

static void copy_strided(char *to, const char *from, const tw_form *form, const int64_t *from_strides, int axis) {
  const int64_t width = form->dtype.bits / 8;
  if (axis == form->ndim) memcpy(to, from, width);
  else if (axis == form->ndim - 1 && form->strides[axis] == 1 && from_strides[axis] == 1)
    memcpy(to, from, form->shape[axis] * width);
  else
    for (int64_t k = 0; k < form->shape[axis]; ++k)
      copy_strided(to + k * form->strides[axis] * width, from + k * from_strides[axis] * width, form, from_strides,
                   axis + 1);
}

// No run may be started meanwhile.
static tw_status replace_weight(const tw_device *device, DLDevice place, char *memory, const char *name,
                                const DLTensor *value) {
  size_t k = 0;
  while (k < SIGNATURE.weight_count && strcmp(SIGNATURE.weights[k].name, name)) ++k;
  if (k == SIGNATURE.weight_count) return REFUSE("the model has no weight `%s` that can be replaced", name);
  const tw_tensor_info *info = &SIGNATURE.weights[k];
  const tw_buffer *buffer = &LIBRARY.buffers[LIBRARY.weights[k].buffer];
  tw_form form = {"weight", name, info->dtype, info->ndim, {0}, {0}};
  for (int axis = 0; axis < form.ndim; ++axis)
    form.shape[axis] = info->axes[axis].min, form.strides[axis] = LIBRARY.weights[k].strides[axis];
  TRY(check_elements(value, &form));
  if (is_empty(&form)) return TW_OK;
  TRY(wait_for_device(device));
  if (value->device.device_type != kDLCPU) {
    TRY(check_placement(value, &form, place));
    if (!holds(device, start_of(value))) return REFUSE("weight `%s` does not lie in the memory of its device", name);
    return copy(device, memory + buffer->offset, start_of(value), buffer->bytes);
  }
  char *staging = new_array(buffer->bytes, 1);
  if (!staging) return no_host_memory();
  int64_t strides[TW_RANK + 1];
  find_strides(value, strides);
  copy_strided(staging, start_of(value), &form, strides, 0);
  const tw_status status = copy(device, memory + buffer->offset, staging, buffer->bytes);
  free(staging);
  return status;
}
