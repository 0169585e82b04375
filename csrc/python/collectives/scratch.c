#include "python/collectives/scratch.h"

#include "comm/backend.h"
#include "device/streams.h"
#include "python/errors.h"

/* The backend tries its own pool next, and reports the failure if there is one. */
static void ignore_error(void *Py_UNUSED(context), const char *Py_UNUSED(kind),
                         const char *Py_UNUSED(message))
{
}

ost_dl_managed *ost_py_scratch_borrow(ost_request *request, const ost_dl_exchange *framework)
{
    const int32_t device = request->op.device;
    int64_t bytes = (int64_t)request->backend->scratch_bytes(&request->op);
    /* A graph has scratch of its own, which no dropped task can give back too early. */
    if (bytes == 0 || !framework->allocate || ost_cuda_may_be_capturing(device, request->stream))
        return NULL;
    ost_dl_tensor wanted = {.device_type = OST_DL_CUDA,
                            .device_id = device,
                            .ndim = 1,
                            .dtype = {.code = OST_DL_UINT, .bits = 8, .lanes = 1},
                            .shape = &bytes};
    ost_dl_managed *made = NULL;
    if (framework->allocate(&wanted, &made, NULL, ignore_error) != 0 || !made) {
        PyErr_Clear();
        return NULL;
    }
    const ost_dl_tensor *tensor = &made->tensor;
    if (!tensor->data || tensor->device_type != OST_DL_CUDA || tensor->device_id != device) {
        ost_py_scratch_release(made);
        return NULL;
    }
    request->scratch = (char *)tensor->data + tensor->byte_offset;
    return made;
}

void ost_py_scratch_release(ost_dl_managed *scratch)
{
    /* A deleter may run Python code, which must not find an exception pending. */
    PyObject *pending = ost_py_take_exception();
    if (scratch->deleter)
        scratch->deleter(scratch);
    ost_py_restore_exception(pending);
}
