/* Group: a handle on the communicator of some ranks. Its collectives are in python/collectives. */
#ifndef OST_PYTHON_GROUP_GROUP_H
#define OST_PYTHON_GROUP_GROUP_H

#include "python/module.h"

#include "comm/comm.h"

/* How the channel of a pipeline's link begins. Its direction, a dot and the sender's rank follow.
 */
#define OST_PY_LINK_CHANNEL "orthostrat."

typedef struct ost_py_group {
    PyObject_HEAD
    ost_comm *comm; /* never NULL; replaced when another handle has closed it */
    int64_t timeout;
    bool closed;
    PyObject *name;                 /* a str, or NULL */
    char label[80];                 /* how messages name the group; may be empty */
    char channel[33];               /* as much of it as the label shows */
    char *options;                  /* OST_OPTIONS_BYTES for the device backend, or NULL */
    struct ost_py_context *context; /* whose communi_parallel_mode its collectives follow */
    uint64_t strategy;              /* its strategy's fingerprint (record/fingerprint.h), or 0 */
    PyObject *weak_references;
    struct ost_py_group *older, *newer;
} ost_py_group;

/* The fingerprint of the strategy that this thread is building, or 0. New handles record it. */
extern _Thread_local uint64_t ost_py_current_strategy;

bool ost_py_is_group(PyObject *object);

/* Whether the group was made by nccl.join, so that its members share nothing but NCCL. */
static inline bool ost_py_group_is_joined(const ost_py_group *group)
{
    return group->comm->job->settings.unique_id != NULL;
}

/* A new handle, in O(axes) for a strided set; nothing is sent. `members` is copied, in the order
 * given, and refused with StrategyError if it repeats a rank or leaves the job. `channel` and
 * `name` are str, or NULL for none. The name only labels the group in messages. */
PyObject *ost_py_group_new(const ost_ranks *members, PyObject *channel, PyObject *name);

/* A new handle in a given job, with any bytes as the channel. The timeout is the job's. */
ost_py_group *ost_py_group_in(ost_job *job, const ost_ranks *members, const char *channel,
                              size_t channel_length);
/* Gives a new handle the caller's `timeout` and `nccl_config`, each of which may be NULL or None.
 */
int ost_py_group_configure(ost_py_group *group, PyObject *timeout, PyObject *nccl_config);

/* Another handle on the same communicator, with the same settings. It has no `nccl_config` to give
 * to a later communicator. */
ost_py_group *ost_py_group_copy(const ost_py_group *group);

/* Replaces the name that messages use. `name` is a str, or NULL for none. */
int ost_py_group_set_name(ost_py_group *group, PyObject *name);

/* Each later collective of the handle reads communi_parallel_mode from `context`. */
void ost_py_group_set_context(ost_py_group *group, struct ost_py_context *context);

/* The communicator to call `method` on. Borrowed until Python code runs. Raises for a closed
 * handle and for a rank that is no member. */
ost_comm *ost_py_group_comm(ost_py_group *group, ost_kind method);

/* Ends the communicator and the handle. Other handles on it get a new communicator. Closing a
 * joined group also stops its job. */
int ost_py_group_close(ost_py_group *group);

/* Puts the call, the group and the rank in front of the message of the pending exception, if that
 * is a refusal of an argument. `argument` names the tensor that was being borrowed, or is NULL. */
void ost_py_group_explain(const ost_py_group *group, ost_kind method, const char *argument);

/* Drops the job's own reference to the world's handle. */
void ost_py_forget_world(void);

/* Adds the Group type, new_group and get_group to the module. The methods communicate, so they come
 * from collectives/group_methods.c. */
int ost_py_group_add_type(PyObject *module, PyMethodDef *methods);

/* Parts of the type, from group_attributes.c and diagnostics.c. */
extern PyGetSetDef ost_py_group_attributes[];
PyObject *ost_py_group_repr(PyObject *self);
PyObject *ost_py_group_stats(PyObject *self, PyObject *none);

#endif
