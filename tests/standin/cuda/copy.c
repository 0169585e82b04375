/* Copies, fills and host functions. */
#include "driver.h"

typedef struct {
    standin_work work;
    void *target;
    const void *source; /* NULL for a fill */
    size_t size;
    unsigned char value;
    char staged[];
} copy;

static void run_copy(standin_work *work)
{
    const copy *job = (copy *)work;
    if (job->source)
        memcpy(job->target, job->source, job->size);
    else
        memset(job->target, job->value, job->size);
}

static copy *copy_new(void *target, const void *source, size_t size, bool stage)
{
    copy *job = standin_alloc(sizeof *job + (stage ? size : 0));
    job->work.run = size ? run_copy : NULL;
    job->target = target;
    job->source = stage && size ? memcpy(job->staged, source, size) : source;
    job->size = size;
    return job;
}

static void copy_touches(copy *job, const standin_range *range)
{
    standin_range_hold(range);
    STANDIN_PUSH(job->work.ranges, *range);
}

static CUresult find_range(const char *call, CUdeviceptr pointer, size_t size, bool write,
                           standin_range *range)
{
    const bool found =
        standin_range_find(call, (void *)pointer, size, write, standin_current_device(), range);
    return found ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult check_host_side(const char *call, stream *queue, const void *host, size_t size)
{
    if (memory_is_device(host))
        return standin_refuse(CUDA_ERROR_INVALID_VALUE, "%s: %p is a device pointer", call, host);
    if (queue->capture && !standin_is_pinned(host, size))
        return capture_break(queue->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, call,
                             "a copy of pageable memory is captured");
    return CUDA_SUCCESS;
}

/* Pageable memory is staged at once; pinned memory is read when the stream gets there. */
static CUresult upload(const char *call, CUdeviceptr device, const void *host, size_t size,
                       stream *queue)
{
    standin_range target;
    STANDIN_TRY(find_range(call, device, size, true, &target));
    STANDIN_TRY(check_host_side(call, queue, host, size));
    copy *job = copy_new(target.bytes, host, size, !standin_is_pinned(host, size));
    copy_touches(job, &target);
    return stream_submit(call, queue, &job->work, NULL);
}

/* A copy into pageable memory holds the host, even when it is called asynchronous. */
static CUresult download(const char *call, void *host, CUdeviceptr device, size_t size,
                         stream *queue)
{
    standin_range source;
    STANDIN_TRY(find_range(call, device, size, false, &source));
    STANDIN_TRY(check_host_side(call, queue, host, size));
    copy *job = copy_new(host, source.bytes, size, false);
    copy_touches(job, &source);
    STANDIN_TRY(stream_submit(call, queue, &job->work, NULL));
    return standin_is_pinned(host, size) ? CUDA_SUCCESS : stream_wait(call, queue);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount,
                              CUstream hStream)
{
    DRIVER_CALL;
    stream *queue;
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    return upload(__func__, dstDevice, srcHost, ByteCount, queue);
}

/* As in CUDA, pageable bytes may still be on their way when this returns. */
CUresult cuMemcpyHtoD_v2(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount)
{
    DRIVER_CALL;
    stream *queue;
    STANDIN_TRY(stream_find(__func__, CU_STREAM_LEGACY, &queue));
    STANDIN_TRY(capture_forbid_unsafe(__func__));
    STANDIN_TRY(stream_wait(__func__, queue));
    STANDIN_TRY(upload(__func__, dstDevice, srcHost, ByteCount, queue));
    return standin_is_pinned(srcHost, ByteCount) ? stream_wait(__func__, queue) : CUDA_SUCCESS;
}

static CUresult copy_on_device(const char *call, CUdeviceptr to, CUdeviceptr from, size_t size,
                               stream *queue)
{
    standin_range target, source;
    STANDIN_TRY(find_range(call, to, size, true, &target));
    STANDIN_TRY(find_range(call, from, size, false, &source));
    if (to < from + size && from < to + size)
        return standin_refuse(CUDA_ERROR_INVALID_VALUE, "%s: source and target overlap", call);
    copy *job = copy_new(target.bytes, source.bytes, size, false);
    copy_touches(job, &target);
    copy_touches(job, &source);
    return stream_submit(call, queue, &job->work, NULL);
}

/* Only from or to a device, and from the start of each side. */
CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *pCopy, CUstream hStream)
{
    DRIVER_CALL;
    stream *queue;
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    const bool is_upload = pCopy->srcMemoryType == CU_MEMORYTYPE_HOST;
    const bool is_download = pCopy->dstMemoryType == CU_MEMORYTYPE_HOST;
    if ((!is_upload && pCopy->srcMemoryType != CU_MEMORYTYPE_DEVICE) ||
        (!is_download && pCopy->dstMemoryType != CU_MEMORYTYPE_DEVICE) ||
        (is_upload && is_download) ||
        (pCopy->srcXInBytes | pCopy->srcY | pCopy->dstXInBytes | pCopy->dstY))
        return standin_refuse(CUDA_ERROR_NOT_SUPPORTED, "%s: not such a copy", __func__);
    if (pCopy->srcPitch < pCopy->WidthInBytes || pCopy->dstPitch < pCopy->WidthInBytes ||
        (pCopy->srcPitch | pCopy->dstPitch) > INT32_MAX)
        return standin_refuse(CUDA_ERROR_INVALID_VALUE, "%s: a pitch is out of range", __func__);
    for (size_t row = 0; row < pCopy->Height; row++) {
        const size_t to = row * pCopy->dstPitch, from = row * pCopy->srcPitch;
        const size_t width = pCopy->WidthInBytes;
        if (is_upload)
            STANDIN_TRY(upload(__func__, pCopy->dstDevice + to, (const char *)pCopy->srcHost + from,
                               width, queue));
        else if (is_download)
            STANDIN_TRY(download(__func__, (char *)pCopy->dstHost + to, pCopy->srcDevice + from,
                                 width, queue));
        else
            STANDIN_TRY(copy_on_device(__func__, pCopy->dstDevice + to, pCopy->srcDevice + from,
                                       width, queue));
    }
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync_v2(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                              CUstream hStream)
{
    DRIVER_CALL;
    stream *queue;
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    return download(__func__, dstHost, srcDevice, ByteCount, queue);
}

CUresult cuMemcpyDtoH_v2(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount)
{
    DRIVER_CALL;
    stream *queue;
    STANDIN_TRY(stream_find(__func__, CU_STREAM_LEGACY, &queue));
    STANDIN_TRY(capture_forbid_unsafe(__func__));
    STANDIN_TRY(download(__func__, dstHost, srcDevice, ByteCount, queue));
    return stream_wait(__func__, queue);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
                              CUstream hStream)
{
    DRIVER_CALL;
    stream *queue;
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    return copy_on_device(__func__, dstDevice, srcDevice, ByteCount, queue);
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream)
{
    DRIVER_CALL;
    stream *queue;
    standin_range target;
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    STANDIN_TRY(find_range(__func__, dstDevice, N, true, &target));
    copy *job = copy_new(target.bytes, NULL, N, false);
    job->value = uc;
    copy_touches(job, &target);
    return stream_submit(__func__, queue, &job->work, NULL);
}

typedef struct {
    standin_work work;
    CUhostFn function;
    void *argument;
} host_call;

static void run_host_call(standin_work *work)
{
    const host_call *job = (host_call *)work;
    job->function(job->argument);
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void *userData)
{
    DRIVER_CALL;
    stream *queue;
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    host_call *job = standin_alloc(sizeof *job);
    *job = (host_call){{.run = run_host_call}, fn, userData};
    return stream_submit(__func__, queue, &job->work, NULL);
}
