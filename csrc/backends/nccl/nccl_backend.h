/* The NCCL backend, for CUDA tensors. It loads NCCL at run time, and reaches CUDA through device/.
 *
 * - transport.c makes NCCL's unique id, and initialises a communicator from it.
 * - teardown.c destroys or aborts the communicator.
 * - calls.c turns an operation into NCCL calls. It derives sends and receives from the collective's
 *   row in op/op.c, so a new collective needs a case there only to use another function of NCCL's.
 * - streams.c orders streams around those calls, and enqueue.c makes the calls.
 * - comparison.c compares the members' calls, by an all-reduce of their digests.
 * - registration.c registers buffers, and allocates memory that is fit for that.
 * - nccl_backend.c finds out when a request has finished or failed, and backstop.c aborts when
 *   the driver blocks that.
 * - nccl_api.h lists NCCL's functions, and library.c loads them. */
#ifndef OST_BACKENDS_NCCL_NCCL_BACKEND_H
#define OST_BACKENDS_NCCL_NCCL_BACKEND_H

#include "comm/backend.h"

/* Before a request reaches this backend, ost_cuda_resolve_device must have accepted its device.
 * NCCL must be loaded too, unless the request involves this rank alone. */
extern const ost_backend ost_nccl_backend;

/* Loads `named` if that is not empty. Otherwise it takes the copy that is in the process already,
 * else `bundled` if that is not empty, else the system's. Not thread-safe. */
OST_CHECKED ost_status ost_nccl_load(const char *named, const char *bundled, ost_error *error);
/* NCCL's version code, such as 22809, or 0 while it is not loaded. */
int ost_nccl_version(void);
/* Makes a unique id. NCCL must be loaded. It listens on a port in this process until the id has
 * been used. */
OST_CHECKED ost_status ost_nccl_make_unique_id(char id[OST_UNIQUE_ID_BYTES], ost_error *error);

#endif
