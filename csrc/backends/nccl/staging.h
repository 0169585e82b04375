/* Carries an operation on host memory through device memory, for members that share only NCCL. */
#ifndef OST_BACKENDS_NCCL_STAGING_H
#define OST_BACKENDS_NCCL_STAGING_H

#include "comm/request.h"

typedef struct ost_nccl_staging ost_nccl_staging;

/* Turns `request` into the same on `device`, with its input on the way there. A barrier becomes the
 * smallest all-reduce. It gets a stream of its own, so it waits for none of the program's kernels.
 * Free `*made` unless it is NULL, even after a failure. */
OST_CHECKED ost_status ost_nccl_staging_begin(ost_request *request, int32_t device,
                                              ost_nccl_staging **made, ost_error *error);

/* Copies the output to the host. The request must have finished. */
OST_CHECKED ost_status ost_nccl_staging_fetch(const ost_nccl_staging *staging, ost_error *error);

/* The device must have let go of the request. */
void ost_nccl_staging_free(ost_nccl_staging *staging);

#endif
