/* Copies and type conversions that work alike on CPU and CUDA memory. */
#ifndef OST_PYTHON_TENSOR_COPY_H
#define OST_PYTHON_TENSOR_COPY_H

#include "python/module.h"

#include "op/convert.h"

/* A loop over at least this many elements runs without the GIL. */
enum { OST_PY_ELEMENTS_WITHOUT_GIL = 1 << 18 };

/* Loads the conversion kernel. Call it once for a device before ost_py_convert, and before any
 * collective is queued, since loading waits for running kernels. */
int ost_py_prepare_conversions(int32_t device);

/* Runs the conversions on the CPU, where it may release the GIL, or queues them on a CUDA
 * stream. */
int ost_py_convert(int32_t device, const ost_conversion *conversions, size_t count, int32_t divisor,
                   void *stream);

/* These copy between CPU memory and `device`, after the work on `stream`, and wait for the copy.
 * They do nothing and return 1 if the stream is capturing a CUDA graph. */
int ost_py_download(int32_t device, void *to, const char *from, size_t bytes, void *stream);
int ost_py_upload(int32_t device, char *to, const void *from, size_t bytes, void *stream);

#endif
