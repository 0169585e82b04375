/* Tensors of which every member has a copy: comparing them, and copying the first member's.
 * `tensors` is a list of contiguous tensors. */
#ifndef OST_PYTHON_TRAINING_REPLICAS_H
#define OST_PYTHON_TRAINING_REPLICAS_H

#include "python/tensor/buffer.h"
#include "python/training/consistency.h"

/* A checksum of each tensor's bytes. It waits for a device's current stream. */
int ost_py_replicas_hash(PyObject *tensors, ost_list_hash *hash);

/* Broadcasts each tensor in a call of its own. The members must have checked that their lists
 * match. */
int ost_py_replicas_broadcast(PyObject *tensors, ost_py_group *group);

/* State for tensors that are copied in every step, such as a module's buffers. It starts zeroed. */
typedef struct {
    ost_py_consistency consistency; /* of their shapes and types; repeated when those change */
    ost_py_buffer *packed;          /* carries the small tensors together */
    PyObject *outgrown;             /* earlier `packed` buffers, which a CUDA graph may still use */
} ost_py_replicas;

/* Copies the first member's tensors, which must be on `device`. Unless their shapes or types are
 * new, it only queues work on a CUDA device. */
int ost_py_replicas_copy(ost_py_replicas *self, PyObject *tensors, ost_py_group *group,
                         int32_t device, const char *caller);
void ost_py_replicas_clear(ost_py_replicas *self);

#endif
