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

/* Rows in device memory. The pitch is as above, or any value for one row. */
typedef struct {
    char *data;
    size_t pitch;
} ost_cuda_pitched;

/* Queues a copy of rows within a device. */
OST_CHECKED ost_status ost_cuda_queue_rows(int32_t device, ost_cuda_pitched to,
                                           ost_cuda_pitched from, size_t width, size_t height,
                                           void *stream, ost_error *error);

/* Waits for the work that is queued on `stream`. No signal ends the wait. */
OST_CHECKED ost_status ost_cuda_await_copies(int32_t device, void *stream, ost_error *error);

#endif
