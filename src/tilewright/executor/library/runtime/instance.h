// The library at one shape: its plan found, its sizes evaluated, and its steps chosen.
#pragma once
#include "status.h"

#define MOST_ELEMENTS ((int64_t)1 << 36)  // Of an input. Plans were sought only up to here.

typedef struct tw_instance {
  int64_t extents[TW_EXTENTS + 1];
  const tw_plan *plan;
  int64_t *values;
  const tw_step **steps;
  int step_count;
  // What a context keeps with it.
  struct tw_instance *older;
  bool is_checked;
  char *checked[TW_ENDS];  // The addresses of its latest run, which need no second look.
  int runs;
  struct tw_graph *graph;
} tw_instance;

static tw_status read_extents(const DLTensor *inputs, size_t count, int64_t *extents) {
  if (count != SIGNATURE.input_count) return REFUSE("the model has %zu inputs, not %zu", SIGNATURE.input_count, count);
  if (count) REQUIRE(inputs);
  for (size_t k = 0; k < count; ++k) {
    const tw_tensor_info *info = &SIGNATURE.inputs[k];
    if (inputs[k].ndim != info->ndim)
      return REFUSE("input `%s` has rank %d, but must have rank %d", info->name, inputs[k].ndim, info->ndim);
    if (info->ndim && !inputs[k].shape) return REFUSE("the shape of input `%s` is a null pointer", info->name);
    for (int axis = 0; axis < info->ndim; ++axis) *extents++ = inputs[k].shape[axis];
  }
  return TW_OK;
}

static tw_status check_extent(const int64_t *extents, const int64_t *own, size_t input, int axis) {
  const tw_tensor_info *info = &SIGNATURE.inputs[input];
  const tw_axis *rule = &info->axes[axis];
  tw_text what = {""};
  append(&what, "dimension %d of input `%s` is %" PRId64, axis, info->name, *own);
  if (rule->min == rule->max && *own != rule->min) return REFUSE("%s, but must be %" PRId64, what.chars, rule->min);
  if (*own < rule->min || *own > rule->max)
    return REFUSE("%s, outside its range [%" PRId64 ", %" PRId64 "]", what.chars, rule->min, rule->max);
  if ((*own - rule->min) % rule->step)
    return REFUSE("%s, but must be %" PRId64 " plus a multiple of %" PRId64, what.chars, rule->min, rule->step);
  for (const tw_tensor_info *other = SIGNATURE.inputs; extents < own; ++other)
    for (int k = 0; k < other->ndim && extents < own; ++k, ++extents)
      if (*rule->name && !strcmp(rule->name, other->axes[k].name) && *extents != *own)
        return REFUSE("%s, but `%s` is %" PRId64 " in input `%s`", what.chars, rule->name, *extents, other->name);
  return TW_OK;
}

// Says why no plan serves these shapes.
static tw_status refuse_shapes(const int64_t *extents, const char *otherwise) {
  tw_text shapes = {""};
  const int64_t *own = extents;
  for (size_t k = 0; k < SIGNATURE.input_count; ++k) {
    append(&shapes, "%s%s", k ? ", " : "", tuple_text(own, SIGNATURE.inputs[k].ndim).chars);
    for (int axis = 0; axis < SIGNATURE.inputs[k].ndim; ++axis) TRY(check_extent(extents, own++, k, axis));
  }
  return REFUSE("inputs of shape %s %s", shapes.chars, otherwise);
}

static bool are_plausible(const int64_t *extents) {
  for (size_t k = 0; k < SIGNATURE.input_count; ++k) {
    int64_t elements = 1;
    for (int axis = 0; axis < SIGNATURE.inputs[k].ndim; ++axis, ++extents) {
      if (*extents < 0 || *extents > MOST_ELEMENTS / elements) return false;
      elements *= MAX(*extents, 1);
    }
  }
  return true;
}

static void clear_instance(tw_instance *instance) {
  free(instance->values);
  free(instance->steps);
}

// For an instance that is zero but for its `extents`. It must be cleared afterwards, also if this fails.
static tw_status evaluate_instance(tw_instance *instance) {
  const int64_t *extents = instance->extents;
  if (!are_plausible(extents)) return refuse_shapes(extents, "are too large");
  for (int k = 0; k < LIBRARY.plan_count && !instance->plan; ++k)
    if (LIBRARY.plans[k].serves(extents)) instance->plan = &LIBRARY.plans[k];
  const tw_plan *plan = instance->plan;
  if (!plan) return refuse_shapes(extents, "have no plan, though each extent lies in its range");
  instance->values = new_array(plan->value_count, sizeof *instance->values);
  instance->steps = new_array(plan->most_steps, sizeof *instance->steps);
  if (!instance->values || !instance->steps) return no_host_memory();
  if (!plan->evaluate(extents, instance->values)) return refuse_shapes(extents, "are too large");
  instance->step_count = plan->choose(instance->values, instance->steps);
  return instance->step_count < 0 ? refuse_shapes(extents, "do not suit one of the model's kernels") : TW_OK;
}

static void find_arguments(const tw_instance *instance, const tw_step *step, char *const *addresses,
                           int64_t *arguments) {
  for (int k = 0; k < step->operand_count; ++k) {
    const tw_operand operand = step->operands[k];
    const uintptr_t base = operand.address == SCALAR ? 0 : (uintptr_t)addresses[operand.address];
    arguments[k] = (int64_t)(base + (uint64_t)instance->values[operand.value]);
  }
}
