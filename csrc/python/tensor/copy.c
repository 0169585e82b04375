/* Runs copies and conversions on the CPU, or queues them on a CUDA stream. */
#include "python/tensor/copy.h"

#include "device/convert_kernel.h"
#include "device/copies.h"
#include "op/tensor.h"
#include "python/errors.h"

int ost_py_prepare_conversions(int32_t device)
{
    if (device == OST_CPU)
        return 0;
    PyObject *path = ost_py_call_helper("orthostrat._interop.libraries", "nvrtc_path", "()");
    const char *bundled = path ? PyBytes_AsString(path) : NULL;
    ost_error error;
    const int result =
        bundled ? ost_py_check(ost_cuda_prepare_conversions(device, bundled, &error), &error) : -1;
    Py_XDECREF(path);
    return result;
}

int ost_py_convert(int32_t device, const ost_conversion *conversions, size_t count, int32_t divisor,
                   void *stream)
{
    size_t elements = 0;
    for (size_t i = 0; i < count; i++)
        elements += conversions[i].count;
    if (elements == 0)
        return 0;
    ost_error error;
    if (device != OST_CPU)
        return ost_py_check(
            ost_cuda_convert_all(device, conversions, count, divisor, stream, &error), &error);
    PyThreadState *saved = elements >= OST_PY_ELEMENTS_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
    ost_convert_all(conversions, count, divisor);
    if (saved)
        PyEval_RestoreThread(saved);
    return 0;
}

static int copy_and_wait(int32_t device, char *to, const char *from, size_t bytes, void *stream,
                         bool is_upload)
{
    if (device == OST_CPU) {
        memcpy(to, from, bytes);
        return 0;
    }
    ost_error error;
    PyThreadState *saved = PyEval_SaveThread();
    const ost_status status = is_upload
                                  ? ost_cuda_upload(device, to, from, bytes, stream, &error)
                                  : ost_cuda_download(device, to, from, bytes, stream, &error);
    PyEval_RestoreThread(saved);
    return status == OST_ERR_VALUE ? 1 : ost_py_check(status, &error);
}

int ost_py_download(int32_t device, void *to, const char *from, size_t bytes, void *stream)
{
    return copy_and_wait(device, to, from, bytes, stream, false);
}

int ost_py_upload(int32_t device, char *to, const void *from, size_t bytes, void *stream)
{
    return copy_and_wait(device, to, from, bytes, stream, true);
}
