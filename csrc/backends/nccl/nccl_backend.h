/* The back end for CUDA memory. It loads the driver and NCCL at run time. */
#ifndef OST_BACKENDS_NCCL_NCCL_BACKEND_H
#define OST_BACKENDS_NCCL_NCCL_BACKEND_H

#include "comm/backend.h"

/* Before a request reaches it, its device must be settled and, unless it involves this rank
 * alone, NCCL must be loaded. */
extern const ost_backend ost_nccl_backend;

/* Loads `named` if that is not empty. Otherwise it takes the copy that is in the process already,
 * else `bundled` if that is not empty, else the system's. Not thread-safe. */
OST_CHECKED ost_status ost_nccl_load(const char *named, const char *bundled, ost_error *error);
/* NCCL's version code, such as 22809, or 0 while it is not loaded. */
int ost_nccl_version(void);
/* A new unique id. NCCL must be loaded; it listens in this process until the id has been used. */
OST_CHECKED ost_status ost_nccl_make_id(char id[OST_UNIQUE_ID_BYTES], ost_error *error);

#endif
