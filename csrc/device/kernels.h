/* Compiling, loading and launching our own CUDA C++ kernels. */
#ifndef OST_DEVICE_KERNELS_H
#define OST_DEVICE_KERNELS_H

#include "base/error.h"

/* A kernel with one parameter, in CUDA C++ that includes no header. Its address identifies it. */
typedef struct {
    const char *source, *name;
} ost_cuda_kernel;

/* Compiles and loads a kernel, unless that is done. NVRTC must be loaded. Loading waits for the
 * device's running kernels, so do it before any kernel waits for a peer. Not thread-safe. */
OST_CHECKED ost_status ost_cuda_prepare_kernel(int32_t device, const ost_cuda_kernel *kernel,
                                               ost_error *error);

/* Queues a prepared kernel, in a capture too. Any thread may call. */
OST_CHECKED ost_status ost_cuda_launch_kernel(int32_t device, const ost_cuda_kernel *kernel,
                                              unsigned blocks, unsigned threads, void *parameter,
                                              void *stream, ost_error *error);

#endif
