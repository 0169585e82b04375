/* Scratch memory that is allocated and freed in a stream's order, from a pool of our own. Any
 * thread may call, during a capture too. For a `device` argument, see device.h. */
#ifndef OST_DEVICE_SCRATCH_H
#define OST_DEVICE_SCRATCH_H

#include "base/error.h"

/* `bytes` is above 0. Fails with OST_ERR_MEMORY if the device is full. */
OST_CHECKED ost_status ost_cuda_scratch_allocate(int32_t device, size_t bytes, char **memory,
                                                 void *stream, ost_error *error);
/* It frees even if `status` is a failure, and then returns that failure. */
ost_status ost_cuda_scratch_free(int32_t device, char *memory, void *stream, ost_status status,
                                 ost_error *error);

#endif
