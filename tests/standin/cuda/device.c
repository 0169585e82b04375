/* Initialisation, devices, primary contexts and error names. */
#include "driver.h"

struct CUctx_st {
    int retained;
};

enum { MAX_DEPTH = 32 };

static struct CUctx_st contexts[STANDIN_MAX_DEVICES];
static bool initialised;
static _Thread_local CUcontext stack[MAX_DEPTH];
static _Thread_local int depth;

CUresult driver_enter(const char *call)
{
    STANDIN_TRY((CUresult)standin_enter(call));
    if (!initialised)
        return standin_refuse(CUDA_ERROR_NOT_INITIALIZED, "%s: called before cuInit", call);
    return CUDA_SUCCESS;
}

int standin_current_device(void)
{
    return depth && stack[depth - 1]->retained ? (int)(stack[depth - 1] - contexts) : -1;
}

CUresult context_require(const char *call, int device)
{
    const int current = standin_current_device();
    if (current < 0)
        return standin_refuse(CUDA_ERROR_INVALID_CONTEXT,
                              "%s: no context is current on this thread", call);
    if (device >= 0 && device != current)
        return standin_refuse(
            CUDA_ERROR_INVALID_CONTEXT,
            "%s: needs the context of device %d, but that of device %d is current", call, device,
            current);
    return CUDA_SUCCESS;
}

static CUresult check_device(CUdevice device)
{
    const bool exists =
        device >= 0 && device < standin_settings.devices && device < STANDIN_MAX_DEVICES;
    return exists ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static CUresult check_context(const char *call, CUcontext context)
{
    for (int device = 0; device < STANDIN_MAX_DEVICES; device++)
        if (context == &contexts[device] && context->retained)
            return CUDA_SUCCESS;
    return standin_refuse(CUDA_ERROR_INVALID_CONTEXT, "%s: %p is not a retained context", call,
                          (void *)context);
}

CUresult cuInit(unsigned int Flags)
{
    STANDIN_LOCKED;
    STANDIN_TRY((CUresult)standin_enter(__func__));
    if (Flags)
        return standin_refuse(CUDA_ERROR_INVALID_VALUE, "cuInit: the flags must be 0");
    initialised = standin_settings.devices > 0;
    return initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *driverVersion)
{
    *driverVersion = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
    DRIVER_CALL;
    *count = standin_settings.devices;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    DRIVER_CALL;
    STANDIN_TRY(check_device(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev)
{
    DRIVER_CALL;
    STANDIN_TRY(check_device(dev));
    snprintf(name, (size_t)len, "Stand-in GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice dev)
{
    DRIVER_CALL;
    STANDIN_TRY(check_device(dev));
    *uuid = (CUuuid){"stand-in"};
    uuid->bytes[15] = (char)dev;
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice dev)
{
    DRIVER_CALL;
    STANDIN_TRY(check_device(dev));
    *bytes = (size_t)80 << 30;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev)
{
    DRIVER_CALL;
    STANDIN_TRY(check_device(dev));
    const int capability = standin_settings.capability ? standin_settings.capability : CAPABILITY;
    if (attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        *pi = capability / 10;
    else if (attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        *pi = capability % 10;
    else if (attrib == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)
        *pi = 1;
    else if (attrib == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)
        *pi = CU_COMPUTEMODE_DEFAULT;
    else
        return standin_refuse(CUDA_ERROR_NOT_SUPPORTED, "%s: attribute %d is not modelled",
                              __func__, attrib);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
    DRIVER_CALL;
    STANDIN_TRY(check_device(dev));
    contexts[dev].retained++;
    standin_count("contexts", 1);
    *pctx = &contexts[dev];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice dev)
{
    DRIVER_CALL;
    STANDIN_TRY(check_device(dev));
    STANDIN_TRY(check_context(__func__, &contexts[dev]));
    contexts[dev].retained--;
    standin_count("contexts", -1);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *pctx)
{
    DRIVER_CALL;
    *pctx = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

/* Programs ask this to learn whether there is a context, so having none breaks no rule. */
CUresult cuCtxGetDevice(CUdevice *device)
{
    DRIVER_CALL;
    if (standin_current_device() < 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    *device = standin_current_device();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx)
{
    DRIVER_CALL;
    if (ctx)
        STANDIN_TRY(check_context(__func__, ctx));
    if (depth)
        depth--;
    if (ctx)
        stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext ctx)
{
    DRIVER_CALL;
    STANDIN_TRY(check_context(__func__, ctx));
    if (depth == MAX_DEPTH)
        return standin_refuse(CUDA_ERROR_INVALID_VALUE,
                              "%s: %d contexts were pushed and not popped", __func__, depth);
    stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *pctx)
{
    DRIVER_CALL;
    if (!depth)
        return standin_refuse(CUDA_ERROR_INVALID_CONTEXT, "%s: there is no context to pop",
                              __func__);
    depth--;
    if (pctx)
        *pctx = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    DRIVER_CALL;
    STANDIN_TRY(context_require(__func__, -1));
    if (leastPriority)
        *leastPriority = 0;
    if (greatestPriority)
        *greatestPriority = -5;
    return CUDA_SUCCESS;
}

#define NAMED(code, text) {code, #code, text}
static const struct {
    CUresult code;
    const char *name, *text;
} errors[] = {
    NAMED(CUDA_SUCCESS, "no error"),
    NAMED(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    NAMED(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    NAMED(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
    NAMED(CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
    NAMED(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    NAMED(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
    NAMED(CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid"),
    NAMED(CUDA_ERROR_NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"),
    NAMED(CUDA_ERROR_INVALID_PTX, "a PTX JIT compilation failed"),
    NAMED(CUDA_ERROR_JIT_COMPILER_NOT_FOUND, "PTX JIT compiler library not found"),
    NAMED(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
    NAMED(CUDA_ERROR_ILLEGAL_STATE, "the operation cannot be performed in the present state"),
    NAMED(CUDA_ERROR_NOT_READY, "device not ready"),
    NAMED(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    NAMED(CUDA_ERROR_NOT_SUPPORTED, "operation not supported"),
    NAMED(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "not permitted while a stream is capturing"),
    NAMED(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error ended the capture"),
    NAMED(CUDA_ERROR_STREAM_CAPTURE_MERGE, "two captures would merge"),
    NAMED(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture did not begin in this stream"),
    NAMED(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "the capture has unjoined work"),
    NAMED(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "dependency on uncaptured work"),
    NAMED(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capture"),
    NAMED(CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture"),
    NAMED(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture"),
    NAMED(CUDA_ERROR_UNKNOWN, "unknown error"),
};

static CUresult describe(CUresult error, bool by_name, const char **text)
{
    *text = NULL;
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++)
        if (errors[i].code == error)
            *text = by_name ? errors[i].name : errors[i].text;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult error, const char **pStr)
{
    return describe(error, true, pStr);
}

CUresult cuGetErrorString(CUresult error, const char **pStr)
{
    return describe(error, false, pStr);
}
