/* Buffer: a flat tensor in memory of our own, on the host or a CUDA device. */
#ifndef OST_PYTHON_TENSOR_BUFFER_H
#define OST_PYTHON_TENSOR_BUFFER_H

#include "python/module.h"

#include "op/dtype.h"

typedef struct ost_py_buffer {
    PyObject_HEAD
    struct ost_py_buffer *owner; /* of the memory; itself, without a reference, unless a view */
    char *data;
    Py_ssize_t count;
    ost_type type;
    int32_t device;
    void *stream; /* an owner's: the one that it was last used on, and that collectives run on */
    bool is_used, is_in_arena;
    size_t loans;     /* through DLPack, that have not ended */
    bool was_exposed; /* through the buffer protocol, whose consumers may keep only a reference */
    bool was_taken;   /* lent or borrowed, since whoever made it last cleared this */
} ost_py_buffer;

extern PyTypeObject *ost_py_Buffer;

/* Its contents are undefined. A device must have been settled. */
ost_py_buffer *ost_py_buffer_new(int32_t device, ost_type type, size_t count);

/* On the host, zeroed, and where the ranks of the host can reach it. */
ost_py_buffer *ost_py_buffer_new_shared(ost_type type, size_t count);

/* `count` elements from element `first` on, with the memory read as `type`. */
PyObject *ost_py_buffer_view(ost_py_buffer *buffer, ost_type type, size_t first, size_t count);

static inline char *ost_py_buffer_at(const ost_py_buffer *buffer, ost_type type, size_t element)
{
    return buffer->data + element * ost_dtype_of(type).size;
}

/* Call before work on it is queued on `stream`, which then follows the work queued so far. */
int ost_py_buffer_use_on(ost_py_buffer *buffer, void *stream);

/* buffer_export.c */

/* Whether a framework may have a view of it. */
bool ost_py_buffer_is_lent(const ost_py_buffer *buffer);

extern PyMethodDef ost_py_buffer_methods[];
int ost_py_buffer_lend(PyObject *object, Py_buffer *view, int flags);

#endif
