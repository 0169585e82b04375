/* Device memory and kernels of our own, and moves into and out of that memory. The device must have
 * been settled, but its context need not be current. Any thread may call. */
#ifndef OST_DEVICE_MEMORY_H
#define OST_DEVICE_MEMORY_H

#include "op/convert.h"

/* `bytes` is above 0. The contents are undefined. */
OST_CHECKED ost_status ost_cuda_allocate(int32_t device, size_t bytes, char **memory,
                                         ost_error *error);
/* Work that uses the memory may still be queued: this waits for all of the device's, collectives
 * included, and so ends any capture on it with an error. */
void ost_cuda_free(int32_t device, char *memory);

/* A kernel with one parameter, in CUDA C++ that includes no header. It is known by its address. */
typedef struct {
    const char *source, *name;
} ost_cuda_kernel;

/* Compiles and loads a kernel, unless that is done. NVRTC must be loaded. Loading waits for the
 * device's running kernels, so do it before any that waits for a peer. Not thread-safe. */
OST_CHECKED ost_status ost_cuda_prepare(int32_t device, const ost_cuda_kernel *kernel,
                                        ost_error *error);

/* Queues a prepared kernel, in a capture too. */
OST_CHECKED ost_status ost_cuda_launch(int32_t device, const ost_cuda_kernel *kernel,
                                       unsigned blocks, unsigned threads, void *parameter,
                                       void *stream, ost_error *error);

/* Loads NVRTC, and prepares the kernel of moves. `bundled` is the path of an NVRTC that Python's
 * packages have, or empty. */
OST_CHECKED ost_status ost_cuda_prepare_conversions(int32_t device, const char *bundled,
                                                    ost_error *error);

/* Queues what ost_convert_all does, on a prepared device, in a capture too. `conversions` need not
 * outlive the call. A move in place is between types of one size. */
OST_CHECKED ost_status ost_cuda_convert_all(int32_t device, const ost_conversion *conversions,
                                            size_t count, int32_t divisor, void *stream,
                                            ost_error *error);

/* These copy behind the work that `stream` holds, and wait. They refuse a capturing stream. */
OST_CHECKED ost_status ost_cuda_download(int32_t device, char *to, const char *from, size_t bytes,
                                         void *stream, ost_error *error);
OST_CHECKED ost_status ost_cuda_upload(int32_t device, char *to, const char *from, size_t bytes,
                                       void *stream, ost_error *error);

/* The same for `height` rows of `width` bytes, which lie `pitch` apart on both sides. The pitch is
 * from `width` to INT32_MAX. */
OST_CHECKED ost_status ost_cuda_upload_rows(int32_t device, char *to, const char *from,
                                            size_t width, size_t pitch, size_t height, void *stream,
                                            ost_error *error);

/* Makes `later` wait for what `earlier` holds now, without blocking the host. It does nothing if
 * only `later` is capturing. */
OST_CHECKED ost_status ost_cuda_order_streams(int32_t device, void *earlier, void *later,
                                              ost_error *error);

#endif
