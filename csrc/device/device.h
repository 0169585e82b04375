/* Finding the CUDA device of an address or a rank, without the driver's types.
 *
 * This folder is all that we use of CUDA. driver_api.h and nvrtc_api.h list every function that we
 * call, and both libraries are loaded at run time. Where a function in this folder takes a
 * `device`, ost_cuda_resolve_device must have accepted it, but its context need not be current. */
#ifndef OST_DEVICE_DEVICE_H
#define OST_DEVICE_DEVICE_H

#include <stdbool.h>

#include "base/error.h"

/* These two load the driver if need be, which is not thread-safe. */

/* The device that owns an address. */
OST_CHECKED ost_status ost_cuda_locate(const void *address, int32_t *device, ost_error *error);
/* Checks a device index. OST_ANY_DEVICE becomes this thread's current device or, if it has none,
 * the one that is conventionally `local_rank`'s. */
OST_CHECKED ost_status ost_cuda_resolve_device(int32_t *device, int32_t local_rank,
                                               ost_error *error);

/* Its compute capability, such as 90 for 9.0. */
OST_CHECKED ost_status ost_cuda_capability(int32_t device, int *capability, ost_error *error);

/* The legacy default stream has two handles, 0 and 1. */
static inline bool ost_cuda_is_same_stream(const void *a, const void *b)
{
    return a == b || ((uintptr_t)a <= 1 && (uintptr_t)b <= 1);
}

#endif
