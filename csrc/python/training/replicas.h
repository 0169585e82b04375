/* Tensors of which every member has a copy: comparing them, and copying the first member's.
 * `tensors` is a list of contiguous tensors. */
#ifndef OST_PYTHON_TRAINING_REPLICAS_H
#define OST_PYTHON_TRAINING_REPLICAS_H

#include "python/tensor/buffer.h"
#include "python/training/consistency.h"

/* A checksum of each tensor's bytes. It waits for a device's current stream. */
int ost_py_replicas_hash(PyObject *tensors, ost_list_hash *hash);

/* With a call for each tensor. The members must know that their lists match. */
int ost_py_replicas_broadcast(PyObject *tensors, ost_py_group *group);

/* For tensors that are copied in every step, such as a module's buffers. Starts as zeros. */
typedef struct {
    ost_py_agreement agreement; /* on their shapes and types, reached again when those change */
    ost_py_buffer *packed;      /* the small ones */
    PyObject *outgrown;         /* a list of earlier ones, which a CUDA graph may still use */
} ost_py_replicas;

/* The tensors must be on `device`. Unless their shapes or types are new, it only queues work there.
 */
int ost_py_replicas_copy(ost_py_replicas *self, PyObject *tensors, ost_py_group *group,
                         int32_t device, const char *caller);
void ost_py_replicas_clear(ost_py_replicas *self);

#endif
