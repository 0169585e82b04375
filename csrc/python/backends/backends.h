/* All that the rest of csrc/python knows of the backends. Only this folder includes their
 * headers. */
#ifndef OST_PYTHON_BACKENDS_BACKENDS_H
#define OST_PYTHON_BACKENDS_BACKENDS_H

#include "python/module.h"

#include "comm/comm.h"
#include "comm/request.h"

/* cpu.c */

/* The backend for CPU tensors among node-local ranks. */
extern const ost_backend *const ost_py_node_local_backend;

/* The backend for CPU calls between hosts: "mpi", "gloo", or else the store. */
const ost_backend *ost_py_inter_node_backend(const char *name);

/* Whether that backend's links use the store: always, or until they carry a tensor. */
bool ost_py_begins_on_store(const ost_backend *inter_node);

/* gloo.c */

const ost_backend *ost_py_gloo_backend(void);

/* nccl.c. It loads neither CUDA nor NCCL until a call needs them. */

extern const ost_backend *const ost_py_device_backend;

/* Loads NCCL, unless that has been done. */
int ost_py_device_load(void);

/* Loads the libraries that `op` needs on `comm`, and chooses its device if no tensor named one. */
int ost_py_device_prepare(const ost_comm *comm, ost_op *op);

/* Reads a group's `nccl_config`. */
int ost_py_device_options(PyObject *config, char bytes[OST_OPTIONS_BYTES]);

/* The options for the control link of a group's members. NCCL must be loaded. */
void ost_py_device_control_options(const ost_comm *user, char bytes[OST_OPTIONS_BYTES]);

/* The device memory that carries a CPU call. These three need no GIL, and have the contracts of
 * device/staging.h. */
typedef struct ost_cuda_staging ost_py_staging;
OST_CHECKED ost_status ost_py_staging_begin(ost_request *request, ost_py_staging **made,
                                            ost_error *error);
OST_CHECKED ost_status ost_py_staging_fetch(const ost_py_staging *staging, ost_error *error);
void ost_py_staging_free(ost_py_staging *staging);

#endif
