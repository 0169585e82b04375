/* Events: each names the task, or the captured node, at which it was last recorded. */
#include "driver.h"

typedef struct {
    int device;
    task *recorded;
    uint64_t capture_id; /* 0 outside a capture */
    size_t node;
} event;

static CUresult event_find(const char *call, CUevent handle, event **found)
{
    if (!(*found = standin_handle_find(STANDIN_EVENT, handle)))
        return standin_refuse(CUDA_ERROR_INVALID_HANDLE, "%s: %p is not a live event", call,
                              (void *)handle);
    return CUDA_SUCCESS;
}

static CUresult event_find_here(const char *call, CUevent handle, event **found)
{
    STANDIN_TRY(event_find(call, handle, found));
    return context_require(call, (*found)->device);
}

static CUresult event_find_for_host(const char *call, CUevent handle, event **found)
{
    STANDIN_TRY(event_find_here(call, handle, found));
    if ((*found)->capture_id)
        return capture_break(capture_find((*found)->capture_id), CUDA_ERROR_CAPTURED_EVENT, call,
                             "the event was recorded in a capture");
    return capture_forbid_unsafe(call);
}

CUresult cuEventCreate(CUevent *phEvent, unsigned int Flags)
{
    DRIVER_CALL;
    STANDIN_TRY(context_require(__func__, -1));
    if (Flags & ~((unsigned)CU_EVENT_BLOCKING_SYNC | (unsigned)CU_EVENT_DISABLE_TIMING))
        return standin_refuse(CUDA_ERROR_INVALID_VALUE, "%s: unknown flags %#x", __func__, Flags);
    event *fresh = standin_alloc(sizeof *fresh);
    fresh->device = standin_current_device();
    *phEvent = standin_handle_new(STANDIN_EVENT, fresh);
    standin_count("events", 1);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent hEvent)
{
    DRIVER_CALL;
    event *dead;
    STANDIN_TRY(event_find_here(__func__, hEvent, &dead));
    task_assign(&dead->recorded, NULL);
    standin_handle_drop(hEvent);
    standin_count("events", -1);
    free(dead);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
    DRIVER_CALL;
    event *mark;
    stream *queue;
    STANDIN_TRY(event_find_here(__func__, hEvent, &mark));
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    STANDIN_TRY(stream_submit(__func__, queue, NULL, NULL));
    task_assign(&mark->recorded, queue->capture ? NULL : queue->tail);
    mark->capture_id = queue->capture ? queue->capture->id : 0;
    mark->node = queue->node;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent)
{
    DRIVER_CALL;
    event *mark;
    STANDIN_TRY(event_find_for_host(__func__, hEvent, &mark));
    if (standin_settings.blocking_queries)
        task_wait(mark->recorded);
    return task_poll(mark->recorded) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent hEvent)
{
    DRIVER_CALL;
    event *mark;
    STANDIN_TRY(event_find_for_host(__func__, hEvent, &mark));
    task_wait(mark->recorded);
    return CUDA_SUCCESS;
}

/* The event may belong to another device. */
CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned int Flags)
{
    DRIVER_CALL;
    event *mark;
    stream *queue;
    STANDIN_TRY(event_find(__func__, hEvent, &mark));
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    if (Flags)
        return standin_refuse(CUDA_ERROR_NOT_SUPPORTED, "%s: flags are not modelled", __func__);
    if (mark->capture_id)
        return capture_follow(__func__, queue, capture_find(mark->capture_id), mark->node);
    if (queue->capture && mark->recorded)
        return capture_break(queue->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION, __func__,
                             "a capturing stream waits for an event from outside the capture");
    return stream_submit(__func__, queue, NULL, mark->recorded);
}
