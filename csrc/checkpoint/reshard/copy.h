/* Copies elements between two tensors of any strides, float types and devices. */
#ifndef OST_CHECKPOINT_RESHARD_COPY_H
#define OST_CHECKPOINT_RESHARD_COPY_H

#include "op/tensor.h"

/* A tensor's elements in C order, from `start` on. */
typedef struct {
    ost_tensor tensor;
    size_t start;
    void *stream;
} ost_elements;

/* Memory for the elements on their way, in two halves. A half holds one element or more. */
typedef struct {
    int32_t device;
    char *data;
    size_t half_bytes;
} ost_copy_buffer;

enum { OST_HOST_HALF_BYTES = 512 << 10, OST_DEVICE_HALF_BYTES = 4 << 20 };

typedef struct {
    ost_copy_buffer on_host;
    ost_copy_buffer on_device; /* its `device` is OST_CPU if there is none */
} ost_copy_buffers;

/* The two do not overlap, and their types are equal or such as op/convert.h converts.
 *
 * Tensors on the buffers' device all have one stream, and a copy between two of them may be only
 * queued; one that converts needs the kernel prepared. Other copies have finished on return. */
OST_CHECKED ost_status ost_elements_copy(const ost_elements *to, const ost_elements *from,
                                         size_t count, const ost_copy_buffers *buffers,
                                         ost_error *error);

#endif
