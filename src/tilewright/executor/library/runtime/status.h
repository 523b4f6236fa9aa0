// Statuses, and the messages that go with them.
#pragma once
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "description.h"

#define LIBRARY TW_PUBLIC(description)
#define SIGNATURE LIBRARY.signature

#define TRY(call)                     \
  do {                                \
    const tw_status tried = (call);   \
    if (tried != TW_OK) return tried; \
  } while (0)
#define REFUSE(...) fail(TW_INVALID_ARGUMENT, __VA_ARGS__)
#define REQUIRE(pointer) TRY((pointer) ? TW_OK : REFUSE("`" #pointer "` is a null pointer"))

// Returned by value, it can stand among the arguments of `fail`. What does not fit is cut off.
typedef struct {
  char chars[512];
} tw_text;

static _Thread_local tw_text message;

__attribute__((format(printf, 2, 3))) static tw_status fail(tw_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message.chars, sizeof message.chars, format, arguments);
  va_end(arguments);
  return status;
}

__attribute__((format(printf, 2, 3))) static void append(tw_text *text, const char *format, ...) {
  const size_t length = strlen(text->chars);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text->chars + length, sizeof text->chars - length, format, arguments);
  va_end(arguments);
}

static tw_text tuple_text(const int64_t *values, int count) {
  tw_text text = {"("};
  for (int k = 0; k < count; ++k) append(&text, "%s%" PRId64, k ? ", " : "", values[k]);
  append(&text, ")");
  return text;
}

static tw_status no_host_memory(void) { return fail(TW_OUT_OF_MEMORY, "the host is out of memory"); }

// Zeroed, and not NULL for a count of 0.
static void *new_array(size_t count, size_t bytes) { return calloc(count ? count : 1, bytes); }
