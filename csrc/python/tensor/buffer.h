/* Buffer: a flat tensor in CPU or CUDA memory that the library allocates. */
#ifndef OST_PYTHON_TENSOR_BUFFER_H
#define OST_PYTHON_TENSOR_BUFFER_H

#include "python/module.h"

#include "op/dtype.h"

typedef struct ost_py_buffer {
    PyObject_HEAD
    struct ost_py_buffer
        *owner; /* of the memory: the buffer itself (uncounted), unless it is a view */
    char *data;
    Py_ssize_t count;
    ost_type type;
    int32_t device;
    void *stream; /* of an owner: the stream of its last use, on which collectives run */
    bool is_used, is_in_arena;
    size_t exports;    /* DLPack exports that are still alive */
    bool was_exposed;  /* by the buffer protocol, whose consumers may keep only a reference */
    bool was_accessed; /* exported or passed to a call since its creator cleared this flag */
    /* If set, it is called in place of freeing the memory, once the device has finished with it. */
    void (*release)(void *context);
    void *release_context;
} ost_py_buffer;

extern PyTypeObject *ost_py_Buffer;

/* The contents are undefined. A CUDA `device` must be an index, not OST_ANY_DEVICE. */
ost_py_buffer *ost_py_buffer_new(int32_t device, ost_type type, size_t count);

/* The same around device memory from another allocator. After a failure the caller still has it. */
ost_py_buffer *ost_py_buffer_adopt(int32_t device, ost_type type, size_t count, char *data,
                                   void (*release)(void *context), void *context);

/* A zeroed CPU buffer in the arena, which node-local ranks can map. */
ost_py_buffer *ost_py_buffer_new_shared(ost_type type, size_t count);

/* `count` elements from element `first` on, with the memory read as `type`. */
PyObject *ost_py_buffer_view(ost_py_buffer *buffer, ost_type type, size_t first, size_t count);

static inline char *ost_py_buffer_at(const ost_py_buffer *buffer, ost_type type, size_t element)
{
    return buffer->data + element * ost_dtype_of(type).size;
}

/* Call before queuing work on the buffer. It makes `stream` wait for the buffer's earlier work. */
int ost_py_buffer_use_on(ost_py_buffer *buffer, void *stream);

/* buffer_export.c */

/* Whether a framework may have a view of it. */
bool ost_py_buffer_is_exported(const ost_py_buffer *buffer);

extern PyMethodDef ost_py_buffer_methods[];
int ost_py_buffer_getbuffer(PyObject *object, Py_buffer *view, int flags);

/* Waits for the device, if the memory of a dropped buffer is still to be freed. */
void ost_py_buffers_finish_frees(void);

#endif
