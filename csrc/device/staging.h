/* Staging an operation on CPU tensors through device memory, for members that can communicate only
 * between their devices. */
#ifndef OST_DEVICE_STAGING_H
#define OST_DEVICE_STAGING_H

#include "comm/request.h"

typedef struct ost_cuda_staging ost_cuda_staging;

/* Turns `request` into the same operation on `device`, and queues the upload of its input. A
 * barrier becomes the smallest all-reduce. The request gets a stream of its own, so it waits for
 * none of the program's kernels. Free `*made` unless it is NULL, even after a failure. */
OST_CHECKED ost_status ost_cuda_staging_begin(ost_request *request, int32_t device,
                                              ost_cuda_staging **made, ost_error *error);

/* Copies the output to CPU memory. The request must have finished. */
OST_CHECKED ost_status ost_cuda_staging_fetch(const ost_cuda_staging *staging, ost_error *error);

/* The device must have released the request. */
void ost_cuda_staging_free(ost_cuda_staging *staging);

#endif
