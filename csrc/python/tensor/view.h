/* Borrows any framework's tensor: finds its memory without a copy, and keeps it alive. */
#ifndef OST_PYTHON_TENSOR_VIEW_H
#define OST_PYTHON_TENSOR_VIEW_H

#include "python/module.h"

#include "op/tensor.h"
#include "python/tensor/dlpack.h"

/* What keeps a borrowed tensor's memory alive. It must not move. */
typedef struct {
    PyObject *object;
    PyObject *keeper; /* what else owns the memory, or NULL */
    ost_dl_managed *managed;
    const ost_dl_exchange *exchange;
    Py_buffer buffer; /* its `obj` is NULL if unused */
} ost_py_hold;

/* Raises TypeError for what is no tensor, and ValueError for one that cannot be borrowed. `stream`
 * is the CUDA stream that the caller named, as an int, or NULL. On failure nothing is held. */
int ost_py_view_borrow(PyObject *object, PyObject *stream, ost_tensor *tensor, ost_py_hold *hold);
void ost_py_view_release(ost_py_hold *hold);

/* Why the tensor is read-only, if its framework needs explaining, or else NULL. The hold owns the
 * text. */
const char *ost_py_view_why_readonly(const ost_py_hold *hold);

/* Describes a tensor without holding it. Only the caller's reference keeps its memory alive. */
int ost_py_view_peek(PyObject *object, ost_tensor *tensor);

/* Call once on a hold that outlives the call, so that the program cannot swap the memory away. */
int ost_py_view_pin(ost_py_hold *hold);

/* As ost_py_view_pin, for a CPU tensor. The memory also survives torch's `storage.resize_`. */
int ost_py_view_pin_memory(ost_py_hold *hold);

/* Finds the current stream of the tensor's framework. Returns 1 if it names one, and else 0. */
int ost_py_view_stream(const ost_py_hold *hold, int32_t device, void **stream);

#endif
