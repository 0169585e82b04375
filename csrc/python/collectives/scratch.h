/* A call's scratch memory, from the allocator of its tensors' framework. That allocator's cache may
 * hold all of the device's memory, so that the backend could get none by itself. */
#ifndef OST_PYTHON_COLLECTIVES_SCRATCH_H
#define OST_PYTHON_COLLECTIVES_SCRATCH_H

#include "python/module.h"

#include "comm/request.h"
#include "python/tensor/dlpack.h"

/* Sets the request's `scratch`, and returns its owner. NULL, with no exception, if the request
 * needs none or the framework gives none. The request's stream must be the framework's current one.
 */
ost_dl_managed *ost_py_scratch_borrow(ost_request *request, const ost_dl_exchange *framework);
void ost_py_scratch_release(ost_dl_managed *scratch);

#endif
