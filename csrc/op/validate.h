/* Turns the arguments of any call into an operation, or refuses them. */
#ifndef OST_OP_VALIDATE_H
#define OST_OP_VALIDATE_H

#include "op/tensor.h"

/* One side's arguments. `tensors` is NULL if this rank takes no part in that side. */
typedef struct {
    const char *name; /* of the argument, for messages */
    const ost_tensor *tensors;
    size_t length;
    bool is_list; /* of one tensor per member */
    const char *counts_name;
    int64_t *counts; /* rows per member, or NULL; only for a parted side */
    ost_part *parts; /* room for one per member if there is a list or counts; the op points here */
} ost_buffer;

/* "out", or "out[2]" in a list. */
ost_name ost_buffer_name(const ost_buffer *buffer, size_t index);

typedef struct {
    ost_kind method;
    ost_redop redop;
    int32_t size, position;
    int64_t root;
    int64_t slices, slice; /* `num` and `id` of the partial operations */
    ost_buffer send, recv;
    /* Whether the members will compare calls on CPU memory, and on a device. */
    bool compared_on_cpu, compared_on_device;
} ost_args;

/* OST_ERR_VALUE names the argument and the values at fault. Nothing is sent or written. */
OST_CHECKED ost_status ost_validate(const ost_args *args, ost_op *op, ost_error *error);

#endif
