/* What GradientSync and ShardedParameters have in common: their settings, a channel of their own,
 * and the check that all members were given the same. */
#ifndef OST_PYTHON_TRAINING_REDUCER_H
#define OST_PYTHON_TRAINING_REDUCER_H

#include "python/args.h"
#include "python/collectives/registration.h"
#include "python/settings/context.h"
#include "python/training/consistency.h"
#include "python/training/entries.h"
#include "python/training/unused_parameters.h"

typedef struct {
    const char *name; /* of the class */
    ost_py_context *context;
    ost_py_group *group; /* its private communicator: "the channel" */
    ost_py_entries grads;
    int32_t device; /* an index, or OST_CPU */

    PyObject *op;
    int32_t divisor; /* of the reduced gradients, for a loss that several members repeat */
    bool in_float32;
    int64_t accumulation, steps; /* steps per reduction, and steps since the last one */

    ost_py_consistency consistency;
    ost_py_usage usage;
    bool copies_weights; /* in the constructor; or else the first step compares them */
    bool registers;      /* the buffers of its collectives, with NCCL */
    bool busy, closed;
} ost_py_reducer;

typedef struct {
    PyObject *grads, *group, *context, *op, *loss_repeats; /* the last three may be NULL */
} ost_py_reducer_arguments;

/* Sends nothing. `params` are the parameters that the gradients belong to, or NULL. Clear `self`
 * even after a failure. */
int ost_py_reducer_init(ost_py_reducer *self, const char *name,
                        const ost_py_reducer_arguments *given, const ost_py_entries *params);
/* Sets `device`. OST_ANY_DEVICE, that of empty tensors, becomes the CPU. */
int ost_py_reducer_set_device(ost_py_reducer *self, int32_t device);
/* The last step of a constructor: reserves the channel's number, and copies the first member's
 * weights unless the context forbids it. */
int ost_py_reducer_open(ost_py_reducer *self, PyObject *given_group, const ost_py_entries *params);

/* A buffer for the collectives of the channel or of a subgroup. If the reducer `registers`, pass it
 * to ost_py_register before its first use. */
ost_py_buffer *ost_py_reducer_new_buffer(const ost_py_reducer *self, ost_type type, size_t count);

/* Adds `more` to the digest, so that the members compare it before the next collective. */
void ost_py_reducer_add_digest(ost_py_reducer *self, uint64_t more);
/* Makes the next consistency check cover the trained weights as they are at this call. */
int ost_py_reducer_compare_weights(ost_py_reducer *self, const ost_py_entries *params);

/* False in a group of one, and in a job that simulates one rank without its peers. */
bool ost_py_reducer_has_peers(const ost_py_reducer *self);
/* Whether the channel is the joined group itself, on which the program may make calls too. */
bool ost_py_reducer_shares_channel(const ost_py_reducer *self);

int ost_py_reducer_traverse(const ost_py_reducer *self, visitproc visit, void *arg);
void ost_py_reducer_clear(ost_py_reducer *self);

/* The value of a flag or an integer setting in the reducer's context. */
static inline int64_t ost_py_reducer_setting(const ost_py_reducer *self, ost_setting setting)
{
    return ost_py_settings_number(&self->context->settings, setting);
}

/* Whether the user has set it, even if to its default. */
static inline bool ost_py_reducer_is_set(const ost_py_reducer *self, ost_setting setting)
{
    return self->context->settings.given[setting] != NULL;
}

/* A group of `count` members of the channel, at every `stride`th position from `first`. */
PyObject *ost_py_reducer_subgroup(const ost_py_reducer *self, int32_t first, int32_t stride,
                                  int32_t count);

/* Closes the channel or a subgroup, unless it is NULL or the joined group that the user gave. */
int ost_py_reducer_close_group(ost_py_group *group);

/* Refuses a closed object, and one that another thread is using. Then sets `busy`. */
int ost_py_reducer_enter(ost_py_reducer *self, const char *method);
int ost_py_reducer_require_open(const ost_py_reducer *self, const char *method);

static inline bool ost_py_reducer_is_due(const ost_py_reducer *self)
{
    return self->steps + 1 >= self->accumulation;
}

/* Reads the argument of `finish` or `reduce`: 1 if it is forced. */
int ost_py_reducer_read_force(ost_py_signature *signature, PyObject *const *args, Py_ssize_t nargs,
                              PyObject *kwnames);

/* A forced call right after a reduction may end a backward pass, or may have nothing to do. A
 * member with nothing pending reports no gradients, so the usage flags decide for all members. */

/* 1 if a gradient here may have changed since it was last reduced. */
int ost_py_reducer_has_pending(const ost_py_reducer *self);
/* Whether the usage flags have shown that no member has a gradient. */
bool ost_py_reducer_is_all_unused(const ost_py_reducer *self);

/* Getters for both classes, whose reducer follows the object's head. The first gives what a
 * reduction multiplies equal gradients by, and the second the channel, or None without peers. */
PyObject *ost_py_reducer_get_factor(PyObject *object, void *closure);
PyObject *ost_py_reducer_get_peers(PyObject *object, void *closure);
/* A static method for both: the checksum of a contiguous tensor. */
PyObject *ost_py_reducer_checksum(PyObject *object, PyObject *tensor);

/* Call before each collective. Only the first sends the digests; with `wait` it raises
 * MismatchError unless they are equal. */
int ost_py_reducer_check_members(ost_py_reducer *self, bool wait);

#endif
