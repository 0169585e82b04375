#include "device/driver.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "device/device.h"
#include "op/op.h"

typedef ost_cuda_api api_type;
static const ost_symbol SYMBOLS[] = {OST_CUDA_FUNCTIONS(OST_SYMBOL_ROW)};
static const ost_symbol GRAPH_SYMBOLS[] = {OST_CUDA_GRAPH_FUNCTIONS(OST_SYMBOL_ROW)};

ost_cuda_api ost_cuda;
static int device_count; /* 0 until the driver is loaded */
static _Atomic CUcontext *contexts;

ost_status ost_cuda_check(CUresult result, const char *function, ost_error *error)
{
    if (result == OST_CU_SUCCESS)
        return OST_OK;
    const char *text = NULL;
    ost_cuda.cuGetErrorString(result, &text);
    return ost_fail(error, OST_ERR_BACKEND, "%s failed with CUDA error %u: %s", function, result,
                    text ? text : "unknown");
}

static ost_status load(ost_error *error)
{
    if (device_count > 0)
        return OST_OK;
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return ost_fail(
            error, OST_ERR_BACKEND,
            "CUDA tensors need NVIDIA's driver, which cannot be loaded: %s; install it, "
            "or in a container pass the GPUs through",
            dlerror());
    const char *missing = ost_symbols_resolve(library, SYMBOLS, OST_LENGTH(SYMBOLS), &ost_cuda);
    if (missing)
        return ost_fail(error, OST_ERR_BACKEND,
                        "the CUDA driver lacks %s; install one for CUDA 11.2 or later", missing);
    ost_cuda.has_graph_functions =
        !ost_symbols_resolve(library, GRAPH_SYMBOLS, OST_LENGTH(GRAPH_SYMBOLS), &ost_cuda);
    int count = 0;
    if (OST_CUDA(error, cuInit, 0) != OST_OK ||
        OST_CUDA(error, cuDeviceGetCount, &count) != OST_OK) {
        ost_error_append(error, "; check nvidia-smi and CUDA_VISIBLE_DEVICES");
        return OST_ERR_BACKEND;
    }
    if (count == 0)
        return ost_fail(error, OST_ERR_BACKEND,
                        "the CUDA driver sees no device; check CUDA_VISIBLE_DEVICES");
    if (!(contexts = calloc((size_t)count, sizeof *contexts)))
        return ost_fail_memory(error);
    device_count = count;
    return OST_OK;
}

ost_status ost_cuda_locate(const void *address, int32_t *device, ost_error *error)
{
    OST_TRY(load(error));
    if (ost_cuda.cuPointerGetAttribute(device, OST_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                       (uintptr_t)address) == OST_CU_SUCCESS)
        return OST_OK;
    return ost_fail(error, OST_ERR_VALUE, "its address, %p, is not CUDA memory", address);
}

ost_status ost_cuda_resolve_device(int32_t *device, int32_t local_rank, ost_error *error)
{
    OST_TRY(load(error));
    if (*device >= device_count)
        return ost_fail(error, OST_ERR_VALUE, "there is no CUDA device %d; this process sees %d",
                        *device, device_count);
    if (*device != OST_ANY_DEVICE)
        return OST_OK;
    CUcontext current = NULL;
    ost_cuda.cuCtxGetCurrent(&current);
    *device = local_rank % device_count;
    return current ? OST_CUDA(error, cuCtxGetDevice, device) : OST_OK;
}

ost_status ost_cuda_capability(int32_t device, int *capability, ost_error *error)
{
    CUdevice handle;
    int major, minor;
    OST_TRY(OST_CUDA(error, cuDeviceGet, &handle, device));
    OST_TRY(OST_CUDA(error, cuDeviceGetAttribute, &major, OST_CU_CAPABILITY_MAJOR, handle));
    OST_TRY(OST_CUDA(error, cuDeviceGetAttribute, &minor, OST_CU_CAPABILITY_MINOR, handle));
    *capability = major * 10 + minor;
    return OST_OK;
}

ost_status ost_cuda_context(int32_t device, CUcontext *context, ost_error *error)
{
    if ((*context = contexts[device]))
        return OST_OK;
    CUdevice handle;
    OST_TRY(OST_CUDA(error, cuDeviceGet, &handle, device));
    OST_TRY(OST_CUDA(error, cuDevicePrimaryCtxRetain, context, handle));
    contexts[device] = *context;
    return OST_OK;
}

CUcontext ost_cuda_enter(CUcontext context)
{
    CUcontext previous = NULL;
    ost_cuda.cuCtxGetCurrent(&previous);
    if (previous != context)
        ost_cuda.cuCtxSetCurrent(context);
    return previous;
}

void ost_cuda_leave(CUcontext context, CUcontext previous)
{
    if (previous != context)
        ost_cuda.cuCtxSetCurrent(previous);
}

CUstreamCaptureMode ost_cuda_begin_relaxed(void)
{
    CUstreamCaptureMode mode = OST_CU_STREAM_CAPTURE_MODE_RELAXED;
    ost_cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

void ost_cuda_end_relaxed(CUstreamCaptureMode previous)
{
    ost_cuda.cuThreadExchangeStreamCaptureMode(&previous);
}

ost_cuda_scope ost_cuda_scope_enter(CUcontext context)
{
    CUcontext previous = ost_cuda_enter(context);
    return (ost_cuda_scope){context, previous, ost_cuda_begin_relaxed()};
}

ost_status ost_cuda_scope_enter_device(int32_t device, ost_cuda_scope *scope, ost_error *error)
{
    CUcontext context;
    OST_TRY(ost_cuda_context(device, &context, error));
    *scope = ost_cuda_scope_enter(context);
    return OST_OK;
}

ost_status ost_cuda_scope_leave(const ost_cuda_scope *scope, ost_status status)
{
    ost_cuda_end_relaxed(scope->mode);
    ost_cuda_leave(scope->context, scope->previous);
    return status;
}
