#include "device/memory.h"

#include <stdlib.h>

#include "device/compiler.h"
#include "device/convert_kernel.h"
#include "device/device.h"

/* The list only grows, at its head, so any thread may read it while one adds to it. */
typedef struct prepared {
    const struct prepared *next;
    const ost_cuda_kernel *kernel;
    int32_t device;
    int capability;
    const char *image; /* shared by devices of one capability */
    CUfunction function;
} prepared;

static const prepared *_Atomic all_prepared;

static const ost_cuda_kernel CONVERT = {ost_convert_kernel_source, OST_CONVERT_KERNEL_NAME};

/* A stay in a device's context, during which no call spoils another stream's capture. */
typedef struct {
    CUcontext context, previous;
    CUstreamCaptureMode mode;
} visit;

static ost_status begin_visit(int32_t device, visit *stay, ost_error *error)
{
    OST_TRY(ost_cuda_context(device, &stay->context, error));
    stay->previous = ost_cuda_enter(stay->context);
    stay->mode = ost_cuda_begin_relaxed();
    return OST_OK;
}

static ost_status end_visit(const visit *stay, ost_status status)
{
    ost_cuda_end_relaxed(stay->mode);
    ost_cuda_leave(stay->context, stay->previous);
    return status;
}

/* Not from a stream's pool, whose memory other GPUs cannot reach unless they are told of it. */
ost_status ost_cuda_allocate(int32_t device, size_t bytes, char **memory, ost_error *error)
{
    visit stay;
    OST_TRY(begin_visit(device, &stay, error));
    CUdeviceptr address = 0;
    const CUresult result = ost_cuda.cuMemAlloc_v2(&address, bytes);
    end_visit(&stay, OST_OK);
    *memory = (char *)address;
    if (result == OST_CU_ERROR_OUT_OF_MEMORY)
        return ost_fail(error, OST_ERR_MEMORY,
                        "CUDA device %d has no room for %zu bytes; if a framework's cache holds "
                        "the memory, empty it first, as torch.cuda.empty_cache() does",
                        device, bytes);
    return ost_cuda_check(result, "cuMemAlloc", error);
}

/* cuMemFree does not promise to wait. If the wait fails, a leak is better than a stray write. */
void ost_cuda_free(int32_t device, char *memory)
{
    visit stay;
    ost_error ignored;
    if (!memory || begin_visit(device, &stay, &ignored) != OST_OK)
        return;
    if (ost_cuda.cuCtxSynchronize() == OST_CU_SUCCESS)
        ost_cuda.cuMemFree_v2((uintptr_t)memory);
    end_visit(&stay, OST_OK);
}

static const prepared *find_prepared(int32_t device, const ost_cuda_kernel *kernel)
{
    const prepared *each = all_prepared;
    while (each && (each->device != device || each->kernel != kernel))
        each = each->next;
    return each;
}

static ost_status query_capability(int32_t device, int *capability, ost_error *error)
{
    CUdevice handle;
    int major, minor;
    OST_TRY(OST_CUDA(error, cuDeviceGet, &handle, device));
    OST_TRY(OST_CUDA(error, cuDeviceGetAttribute, &major, OST_CU_CAPABILITY_MAJOR, handle));
    OST_TRY(OST_CUDA(error, cuDeviceGetAttribute, &minor, OST_CU_CAPABILITY_MINOR, handle));
    *capability = major * 10 + minor;
    return OST_OK;
}

static void append_versions(ost_error *error)
{
    int driver = 0;
    ost_cuda.cuDriverGetVersion(&driver);
    ost_error_append(
        error, "; NVRTC %d.%d (%s) compiled the kernel, and the driver is for CUDA %d.%d",
        ost_nvrtc.major, ost_nvrtc.minor, ost_nvrtc.path, driver / 1000, driver % 1000 / 10);
    if (ost_nvrtc.major > driver / 1000)
        ost_error_append(error, ", so update the driver or install CUDA %d's NVRTC", driver / 1000);
}

/* A driver that loads lazily does so when the function is asked for, and not at its launch. */
static ost_status load(prepared *fresh, ost_error *error)
{
    visit stay;
    OST_TRY(begin_visit(fresh->device, &stay, error));
    CUmodule module;
    ost_status status = OST_CUDA(error, cuModuleLoadData, &module, fresh->image);
    if (status == OST_OK)
        status =
            OST_CUDA(error, cuModuleGetFunction, &fresh->function, module, fresh->kernel->name);
    if (status != OST_OK)
        append_versions(error);
    return end_visit(&stay, status);
}

static ost_status prepare(prepared *fresh, ost_error *error)
{
    OST_TRY(query_capability(fresh->device, &fresh->capability, error));
    for (const prepared *each = all_prepared; each; each = each->next) {
        if (each->kernel == fresh->kernel && each->capability == fresh->capability) {
            fresh->image = each->image;
            return load(fresh, error);
        }
    }
    ost_nvrtc_output output;
    OST_TRY(ost_nvrtc_compile(fresh->kernel->source, fresh->capability, &output, error));
    fresh->image = output.image;
    const ost_status status = load(fresh, error);
    if (status == OST_OK)
        output.image = NULL;
    ost_nvrtc_output_free(&output);
    return status;
}

ost_status ost_cuda_prepare(int32_t device, const ost_cuda_kernel *kernel, ost_error *error)
{
    if (find_prepared(device, kernel))
        return OST_OK;
    prepared *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return ost_fail_memory(error);
    *fresh = (prepared){.next = all_prepared, .kernel = kernel, .device = device};
    const ost_status status = prepare(fresh, error);
    if (status == OST_OK)
        all_prepared = fresh;
    else
        free(fresh);
    return status;
}

static ost_status begin_launch(int32_t device, const ost_cuda_kernel *kernel, CUfunction *function,
                               visit *stay, ost_error *error)
{
    const prepared *found = find_prepared(device, kernel);
    if (!found)
        return ost_fail(error, OST_ERR_BACKEND, "%s was not prepared on CUDA device %d",
                        kernel->name, device);
    *function = found->function;
    return begin_visit(device, stay, error);
}

ost_status ost_cuda_launch(int32_t device, const ost_cuda_kernel *kernel, unsigned blocks,
                           unsigned threads, void *parameter, void *stream, ost_error *error)
{
    CUfunction function = NULL;
    visit stay = {0};
    OST_TRY(begin_launch(device, kernel, &function, &stay, error));
    return end_visit(&stay, OST_CUDA(error, cuLaunchKernel, function, blocks, 1, 1, threads, 1, 1,
                                     0, stream, &parameter, NULL));
}

ost_status ost_cuda_prepare_conversions(int32_t device, const char *bundled, ost_error *error)
{
    OST_TRY(ost_nvrtc_load(bundled, error));
    return ost_cuda_prepare(device, &CONVERT, error);
}

ost_status ost_cuda_convert_all(int32_t device, const ost_conversion *conversions, size_t count,
                                int32_t divisor, void *stream, ost_error *error)
{
    if (count == 0)
        return OST_OK;
    CUfunction function = NULL;
    visit stay = {0};
    OST_TRY(begin_launch(device, &CONVERT, &function, &stay, error));
    return end_visit(
        &stay, ost_convert_kernel_launch(function, conversions, count, divisor, stream, error));
}

static ost_status refuse_capture(CUstream stream, ost_error *error)
{
    CUstreamCaptureStatus capture;
    OST_TRY(OST_CUDA(error, cuStreamIsCapturing, stream, &capture));
    if (capture != OST_CU_STREAM_CAPTURE_STATUS_NONE)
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
    visit stay;
    OST_TRY(begin_visit(device, &stay, error));
    return end_visit(&stay, copy_and_wait(to, from, bytes, false, stream, error));
}

ost_status ost_cuda_upload(int32_t device, char *to, const char *from, size_t bytes, void *stream,
                           ost_error *error)
{
    visit stay;
    OST_TRY(begin_visit(device, &stay, error));
    return end_visit(&stay, copy_and_wait(to, from, bytes, true, stream, error));
}

static ost_status copy_rows_and_wait(const CUDA_MEMCPY2D *rows, CUstream stream, ost_error *error)
{
    OST_TRY(refuse_capture(stream, error));
    OST_TRY(OST_CUDA(error, cuMemcpy2DAsync_v2, rows, stream));
    return OST_CUDA(error, cuStreamSynchronize, stream);
}

ost_status ost_cuda_upload_rows(int32_t device, char *to, const char *from, size_t width,
                                size_t pitch, size_t height, void *stream, ost_error *error)
{
    const CUDA_MEMCPY2D rows = {.srcMemoryType = OST_CU_MEMORYTYPE_HOST,
                                .srcHost = from,
                                .srcPitch = pitch,
                                .dstMemoryType = OST_CU_MEMORYTYPE_DEVICE,
                                .dstDevice = (uintptr_t)to,
                                .dstPitch = pitch,
                                .WidthInBytes = width,
                                .Height = height};
    visit stay;
    OST_TRY(begin_visit(device, &stay, error));
    return end_visit(&stay, copy_rows_and_wait(&rows, stream, error));
}

/* Asking about the default stream fails during a blocking stream's capture, and it has none. */
static bool is_capturing(CUstream stream)
{
    CUstreamCaptureStatus capture;
    return ost_cuda.cuStreamIsCapturing(stream, &capture) == OST_CU_SUCCESS &&
           capture != OST_CU_STREAM_CAPTURE_STATUS_NONE;
}

static ost_status order(CUstream earlier, CUstream later, ost_error *error)
{
    /* A capture may not wait for work outside it. Whoever replays the graph orders the two. */
    if (is_capturing(later) && !is_capturing(earlier))
        return OST_OK;
    CUevent event;
    OST_TRY(OST_CUDA(error, cuEventCreate, &event, OST_CU_EVENT_DISABLE_TIMING));
    ost_status status = OST_CUDA(error, cuEventRecord, event, earlier);
    if (status == OST_OK)
        status = OST_CUDA(error, cuStreamWaitEvent, later, event, 0);
    ost_cuda.cuEventDestroy_v2(event);
    return status;
}

ost_status ost_cuda_order_streams(int32_t device, void *earlier, void *later, ost_error *error)
{
    if (ost_cuda_is_same_stream(earlier, later))
        return OST_OK;
    visit stay;
    OST_TRY(begin_visit(device, &stay, error));
    return end_visit(&stay, order(earlier, later, error));
}
