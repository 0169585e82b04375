/* Copies within device memory, and between it and CPU memory. Any thread may call. */
#ifndef OST_DEVICE_COPIES_H
#define OST_DEVICE_COPIES_H

#include "base/error.h"

/* Queues a copy within device memory, unless there is nothing to do. Needs the stream's context. */
OST_CHECKED ost_status ost_cuda_copy(char *to, const char *from, size_t bytes, void *stream,
                                     ost_error *error);

/* These copy after the work that is queued on `stream`, and wait. They refuse a capturing stream.
 */
OST_CHECKED ost_status ost_cuda_download(int32_t device, char *to, const char *from, size_t bytes,
                                         void *stream, ost_error *error);
OST_CHECKED ost_status ost_cuda_upload(int32_t device, char *to, const char *from, size_t bytes,
                                       void *stream, ost_error *error);

/* The same for `height` rows of `width` bytes, which lie `pitch` apart on both sides. The pitch is
 * from `width` to INT32_MAX. */
OST_CHECKED ost_status ost_cuda_upload_rows(int32_t device, char *to, const char *from,
                                            size_t width, size_t pitch, size_t height, void *stream,
                                            ost_error *error);

#endif
