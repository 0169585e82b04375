/* What the Python types need of CUDA and NCCL. Nothing is loaded until one of these is called. */
#ifndef OST_PYTHON_JOB_DEVICE_H
#define OST_PYTHON_JOB_DEVICE_H

#include "python/module.h"

#include "comm/comm.h"
#include "op/tensor.h"

/* Sets the device of a CUDA tensor that does not say where it is. */
int ost_py_device_locate(ost_tensor *tensor);

/* Loads NCCL, unless it is loaded. */
int ost_py_load_nccl(void);

/* Loads the libraries that `op` needs on `comm`, and settles its device if no tensor named one. */
int ost_py_device_prepare(const ost_comm *comm, ost_op *op);

/* Reads a group's `nccl_config`. */
int ost_py_device_options(PyObject *config, char bytes[OST_OPTIONS_BYTES]);

#endif
