#include "device/streams.h"

#include "device/device.h"

ost_status ost_cuda_is_capturing(CUstream stream, bool *capturing, ost_error *error)
{
    CUstreamCaptureStatus status;
    OST_TRY(OST_CUDA(error, cuStreamIsCapturing, stream, &status));
    *capturing = status != OST_CU_STREAM_CAPTURE_STATUS_NONE;
    return OST_OK;
}

ost_status ost_cuda_make_priority_stream(CUstream *stream, ost_error *error)
{
    int lowest, highest;
    OST_TRY(OST_CUDA(error, cuCtxGetStreamPriorityRange, &lowest, &highest));
    return OST_CUDA(error, cuStreamCreateWithPriority, stream, OST_CU_STREAM_NON_BLOCKING, highest);
}

ost_status ost_cuda_ensure_event(CUevent *event, ost_error *error)
{
    return *event ? OST_OK : OST_CUDA(error, cuEventCreate, event, OST_CU_EVENT_DISABLE_TIMING);
}

ost_status ost_cuda_wait_for_stream(CUstream waiting, CUstream awaited, ost_error *error)
{
    CUevent event = NULL;
    OST_TRY(ost_cuda_ensure_event(&event, error));
    ost_status status = OST_CUDA(error, cuEventRecord, event, awaited);
    if (status == OST_OK)
        status = OST_CUDA(error, cuStreamWaitEvent, waiting, event, 0);
    ost_cuda.cuEventDestroy_v2(event);
    return status;
}

/* A query of the default stream fails while a blocking stream captures. The default stream never
 * captures itself, so a failure counts as no. */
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
    return ost_cuda_wait_for_stream(later, earlier, error);
}

ost_status ost_cuda_order_streams(int32_t device, void *earlier, void *later, ost_error *error)
{
    if (ost_cuda_is_same_stream(earlier, later))
        return OST_OK;
    ost_cuda_scope scope;
    OST_TRY(ost_cuda_scope_enter_device(device, &scope, error));
    return ost_cuda_scope_leave(&scope, order(earlier, later, error));
}

bool ost_cuda_may_be_capturing(int32_t device, void *stream)
{
    ost_cuda_scope scope;
    ost_error error;
    bool capturing = true;
    if (ost_cuda_scope_enter_device(device, &scope, &error) == OST_OK)
        ost_cuda_scope_leave(&scope, ost_cuda_is_capturing(stream, &capturing, &error));
    return capturing;
}
