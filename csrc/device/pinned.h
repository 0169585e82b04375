/* A pool of cache lines in pinned (page-locked) CPU memory, which kernels access directly. A whole
 * line has one user, so the CPU and a device never write to the same one. Any thread may call. */
#ifndef OST_DEVICE_PINNED_H
#define OST_DEVICE_PINNED_H

#include "base/error.h"

enum { OST_CUDA_PINNED_BYTES = 64 };

/* The line's contents are undefined. Needs a context. */
OST_CHECKED ost_status ost_cuda_pinned_acquire(char **line, ost_error *error);
/* The device must have finished with the line. This makes no call to the driver. */
void ost_cuda_pinned_release(char *line);

#endif
