/* Copies between a tensor on any device and some of its elements, packed in CPU memory. */
#ifndef OST_CHECKPOINT_PACKING_H
#define OST_CHECKPOINT_PACKING_H

#include "op/tensor.h"

/* The elements [start, stop) in C order, which are not none. */
typedef struct {
    size_t start, stop;
    char *data;
} ost_packed;

/* Fills `packed`, or with `is_write` the tensor, whose elements must then not alias each other. On
 * a device it follows the work on `stream`, waits, and writes nothing between the elements. */
OST_CHECKED ost_status ost_packed_copy(const ost_tensor *tensor, ost_packed packed, bool is_write,
                                       void *stream, ost_error *error);

#endif
