/* Memory from NCCL's allocator, and its registration. It also serves torch's memory pools. */
#ifndef OST_PYTHON_BACKENDS_NCCL_MEMORY_H
#define OST_PYTHON_BACKENDS_NCCL_MEMORY_H

#include "comm/comm.h"
#include "python/tensor/buffer.h"

/* Loads NCCL, and raises if it cannot register buffers. */
int ost_py_check_registration(void);

/* As ost_py_buffer_new, on a device. While it is registered, its memory outlives it. */
ost_py_buffer *ost_py_registrable_buffer_new(int32_t device, ost_type type, size_t count);

typedef struct {
    char *data;
    size_t bytes;
    const ost_py_buffer *buffer; /* the registrable one that holds it, or NULL if the caller does */
} ost_py_range;

static inline ost_py_range ost_py_range_of(const ost_py_buffer *buffer)
{
    const size_t count = buffer->count ? (size_t)buffer->count : 1;
    return (ost_py_range){buffer->data, count * ost_dtype_of(buffer->type).size, buffer};
}

/* These have the contracts of backends/nccl/registration.h. The first returns whether the range is
 * now registered. */
int ost_py_range_register(ost_comm *comm, ost_py_range range, int64_t timeout);
int ost_py_range_deregister(ost_comm *comm, char *data, int64_t timeout);

#endif
