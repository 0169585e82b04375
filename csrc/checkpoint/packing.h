/* Copies between a tensor on any device and some of its elements, packed in C order. */
#ifndef OST_CHECKPOINT_PACKING_H
#define OST_CHECKPOINT_PACKING_H

#include "op/tensor.h"

/* The elements [start, stop) in C order, which are not none. */
typedef struct {
    size_t start, stop;
    char *data;
} ost_packed;

/* Fills `packed`, which is CPU memory, or with `is_write` the tensor, whose elements must then not
 * alias each other. On a device it follows the work on `stream`, waits, and writes nothing between
 * the elements. */
OST_CHECKED ost_status ost_packed_copy(const ost_tensor *tensor, ost_packed packed, bool is_write,
                                       void *stream, ost_error *error);

/* The same for less than 2 GiB that are packed on the tensor's own device. It only queues the copy,
 * and takes only a tensor that passes the test. */
bool ost_packs_on_device(const ost_tensor *tensor);
OST_CHECKED ost_status ost_packed_queue(const ost_tensor *tensor, ost_packed packed, bool is_write,
                                        void *stream, ost_error *error);

#endif
