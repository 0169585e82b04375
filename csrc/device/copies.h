/* Copies within device memory, and between it and CPU memory. Any thread may call. */
#ifndef OST_DEVICE_COPIES_H
#define OST_DEVICE_COPIES_H

#include <stdbool.h>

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

/* `height` rows of `width` bytes. Each side's pitch is from `width` to INT32_MAX. */
typedef struct {
    char *on_device, *on_host;
    size_t device_pitch, host_pitch, width, height;
} ost_cuda_rows;

/* The same for rows, in either direction. */
OST_CHECKED ost_status ost_cuda_copy_rows(int32_t device, const ost_cuda_rows *rows, bool is_upload,
                                          void *stream, ost_error *error);

#endif
