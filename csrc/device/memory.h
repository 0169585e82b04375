/* Device memory of our own. Any thread may call. For a `device` argument, see device.h. */
#ifndef OST_DEVICE_MEMORY_H
#define OST_DEVICE_MEMORY_H

#include "base/error.h"

/* `bytes` is above 0. The contents are undefined. */
OST_CHECKED ost_status ost_cuda_allocate(int32_t device, size_t bytes, char **memory,
                                         ost_error *error);
/* Work that uses the memory may still be queued, so this waits for all of the device's work,
 * collectives included. That ends any capture on the device with an error. */
void ost_cuda_free(int32_t device, char *memory);
/* The same for memory from another allocator, which `release` gives back. */
void ost_cuda_release(int32_t device, void (*release)(void *context), void *context);

/* These allocate and free scratch memory in a stream's order. They need the stream's context. */
OST_CHECKED ost_status ost_cuda_allocate_async(size_t bytes, char **memory, void *stream,
                                               ost_error *error);
/* It frees even if `status` is a failure, and then returns that failure. */
ost_status ost_cuda_free_async(char *memory, void *stream, ost_status status, ost_error *error);

#endif
