/* Long-lived device memory of our own. Any thread may call. For a `device` argument, see device.h.
 */
#ifndef OST_DEVICE_MEMORY_H
#define OST_DEVICE_MEMORY_H

#include <stdbool.h>

#include "base/error.h"

/* `bytes` is above 0. The contents are undefined. If the device is full, it calls
 * ost_cuda_finish_frees and tries again. */
OST_CHECKED ost_status ost_cuda_allocate(int32_t device, size_t bytes, char **memory,
                                         ost_error *error);

typedef struct {
    int32_t device;
    char *data;
    /* Gives the memory back to its allocator. NULL if that is ost_cuda_allocate. */
    void (*release)(void *context);
    void *context;
} ost_cuda_block;

/* Frees memory that queued work may still use. A destructor may call it, during a capture too.
 *
 * Freeing waits for all of the device's work, and a kernel that waits for a peer may depend on what
 * the caller does next. So while there may be such a kernel, the free is put off, and a thread
 * makes it once there is none. */
void ost_cuda_free(ost_cuda_block block);
/* Makes the frees that were put off, and so may wait for the device. */
void ost_cuda_finish_frees(void);
/* Whoever launches such kernels gives a function that tells when none is in flight. */
void ost_cuda_set_idle_test(bool (*is_idle)(void));

#endif
