/* Copies and type conversions that work alike on CPU and CUDA memory. */
#ifndef OST_PYTHON_TENSOR_COPY_H
#define OST_PYTHON_TENSOR_COPY_H

#include "python/module.h"

#include "op/convert.h"

/* A loop over at least this many elements runs without the GIL. */
enum { OST_PY_ELEMENTS_WITHOUT_GIL = 1 << 18 };

/* Needed once for a device before ost_py_move, and before any collective that could be in its way.
 */
int ost_py_prepare_moves(int32_t device);

/* Runs the moves on the host, where it may give up the GIL, or queues them on a device's stream. */
int ost_py_move(int32_t device, const ost_conversion *moves, size_t count, int32_t divisor,
                void *stream);

/* These copy between the host and memory on `device`, behind the work that `stream` holds, and
 * wait. They return 1, having done nothing, if the stream is capturing a CUDA graph. */
int ost_py_download(int32_t device, void *to, const char *from, size_t bytes, void *stream);
int ost_py_upload(int32_t device, char *to, const void *from, size_t bytes, void *stream);

#endif
