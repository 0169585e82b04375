#include "device/copies.h"

#include "device/streams.h"

ost_status ost_cuda_copy(char *to, const char *from, size_t bytes, void *stream, ost_error *error)
{
    if (bytes == 0 || to == from)
        return OST_OK;
    return OST_CUDA(error, cuMemcpyDtoDAsync_v2, (uintptr_t)to, (uintptr_t)from, bytes, stream);
}

static ost_status refuse_capture(CUstream stream, ost_error *error)
{
    bool capturing;
    OST_TRY(ost_cuda_is_capturing(stream, &capturing, error));
    if (capturing)
        return ost_fail(error, OST_ERR_VALUE, "its stream is capturing a CUDA graph");
    return OST_OK;
}

static ost_status copy_and_wait(char *to, const char *from, size_t bytes, bool is_upload,
                                CUstream stream, ost_error *error)
{
    OST_TRY(refuse_capture(stream, error));
    OST_TRY(is_upload ? OST_CUDA(error, cuMemcpyHtoDAsync_v2, (uintptr_t)to, from, bytes, stream)
                      : OST_CUDA(error, cuMemcpyDtoHAsync_v2, to, (uintptr_t)from, bytes, stream));
    return OST_CUDA(error, cuStreamSynchronize, stream);
}

ost_status ost_cuda_download(int32_t device, char *to, const char *from, size_t bytes, void *stream,
                             ost_error *error)
{
    ost_cuda_scope scope;
    OST_TRY(ost_cuda_scope_enter_device(device, &scope, error));
    return ost_cuda_scope_leave(&scope, copy_and_wait(to, from, bytes, false, stream, error));
}

ost_status ost_cuda_upload(int32_t device, char *to, const char *from, size_t bytes, void *stream,
                           ost_error *error)
{
    ost_cuda_scope scope;
    OST_TRY(ost_cuda_scope_enter_device(device, &scope, error));
    return ost_cuda_scope_leave(&scope, copy_and_wait(to, from, bytes, true, stream, error));
}

static ost_status copy_rows_and_wait(const CUDA_MEMCPY2D *rows, CUstream stream, ost_error *error)
{
    OST_TRY(refuse_capture(stream, error));
    OST_TRY(OST_CUDA(error, cuMemcpy2DAsync_v2, rows, stream));
    return OST_CUDA(error, cuStreamSynchronize, stream);
}

ost_status ost_cuda_copy_rows(int32_t device, const ost_cuda_rows *rows, bool is_upload,
                              void *stream, ost_error *error)
{
    CUDA_MEMCPY2D copy = {.WidthInBytes = rows->width, .Height = rows->height};
    if (is_upload) {
        copy.srcMemoryType = OST_CU_MEMORYTYPE_HOST;
        copy.srcHost = rows->on_host;
        copy.srcPitch = rows->host_pitch;
        copy.dstMemoryType = OST_CU_MEMORYTYPE_DEVICE;
        copy.dstDevice = (uintptr_t)rows->on_device;
        copy.dstPitch = rows->device_pitch;
    } else {
        copy.srcMemoryType = OST_CU_MEMORYTYPE_DEVICE;
        copy.srcDevice = (uintptr_t)rows->on_device;
        copy.srcPitch = rows->device_pitch;
        copy.dstMemoryType = OST_CU_MEMORYTYPE_HOST;
        copy.dstHost = rows->on_host;
        copy.dstPitch = rows->host_pitch;
    }
    ost_cuda_scope scope;
    OST_TRY(ost_cuda_scope_enter_device(device, &scope, error));
    return ost_cuda_scope_leave(&scope, copy_rows_and_wait(&copy, stream, error));
}

ost_status ost_cuda_queue_rows(int32_t device, ost_cuda_pitched to, ost_cuda_pitched from,
                               size_t width, size_t height, void *stream, ost_error *error)
{
    const CUDA_MEMCPY2D copy = {.srcMemoryType = OST_CU_MEMORYTYPE_DEVICE,
                                .srcDevice = (uintptr_t)from.data,
                                .srcPitch = from.pitch,
                                .dstMemoryType = OST_CU_MEMORYTYPE_DEVICE,
                                .dstDevice = (uintptr_t)to.data,
                                .dstPitch = to.pitch,
                                .WidthInBytes = width,
                                .Height = height};
    ost_cuda_scope scope;
    OST_TRY(ost_cuda_scope_enter_device(device, &scope, error));
    return ost_cuda_scope_leave(
        &scope, height == 1 ? ost_cuda_copy(to.data, from.data, width, stream, error)
                            : OST_CUDA(error, cuMemcpy2DAsync_v2, &copy, stream));
}

ost_status ost_cuda_await_copies(int32_t device, void *stream, ost_error *error)
{
    ost_cuda_scope scope;
    OST_TRY(ost_cuda_scope_enter_device(device, &scope, error));
    return ost_cuda_scope_leave(&scope, OST_CUDA(error, cuStreamSynchronize, stream));
}
