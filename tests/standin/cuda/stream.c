/* Streams, with the implicit ordering between the legacy stream and the blocking ones. */
#include "driver.h"

static stream *streams;
static stream *legacy_streams[STANDIN_MAX_DEVICES];
static _Thread_local stream *thread_streams[STANDIN_MAX_DEVICES];
static int lane_users[LANES];

static int take_lane(void)
{
    static int lane;
    for (int tries = 0; tries <= LANES; tries++)
        if (!lane_users[lane = (lane + 1) % LANES])
            break;
    lane_users[lane]++;
    return lane;
}

static stream *stream_new(bool blocking, bool legacy)
{
    stream *fresh = standin_alloc(sizeof *fresh);
    *fresh = (stream){.handle = standin_handle_new(STANDIN_STREAM, fresh),
                      .device = standin_current_device(),
                      .lane = take_lane(),
                      .blocking = blocking,
                      .legacy = legacy,
                      .next = streams};
    return streams = fresh;
}

static bool is_default(CUstream handle)
{
    return !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
}

CUresult stream_find(const char *call, CUstream handle, stream **found)
{
    STANDIN_TRY(context_require(call, -1));
    if (is_default(handle)) {
        const bool legacy = handle != CU_STREAM_PER_THREAD;
        stream **slot = &(legacy ? legacy_streams : thread_streams)[standin_current_device()];
        *found = *slot = *slot ? *slot : stream_new(!legacy, legacy);
        return CUDA_SUCCESS;
    }
    if (!(*found = standin_handle_find(STANDIN_STREAM, handle)))
        return standin_refuse(CUDA_ERROR_INVALID_HANDLE, "%s: %p is not a live stream", call,
                              (void *)handle);
    return context_require(call, (*found)->device);
}

CUresult standin_stream_resolve(const char *call, CUstream *handle)
{
    stream *queue;
    STANDIN_TRY(stream_find(call, *handle, &queue));
    *handle = queue->handle;
    return CUDA_SUCCESS;
}

bool standin_stream_capturing(CUstream resolved)
{
    const stream *queue = standin_handle_find(STANDIN_STREAM, resolved);
    return queue && queue->capture;
}

CUresult stream_predecessors(const char *call, stream *queue, task_list *after)
{
    if (queue->capture)
        return capture_break(queue->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, call,
                             "the stream is capturing");
    STANDIN_PUSH(*after, queue->tail);
    if (queue->blocking && legacy_streams[queue->device])
        STANDIN_PUSH(*after, legacy_streams[queue->device]->tail);
    for (stream *other = streams; other && queue->legacy; other = other->next) {
        if (!other->blocking || other->device != queue->device)
            continue;
        if (other->capture) {
            free(after->items);
            *after = (task_list){0};
            return capture_break(other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, call,
                                 "the legacy stream is used while a blocking stream is capturing");
        }
        STANDIN_PUSH(*after, other->tail);
    }
    return CUDA_SUCCESS;
}

static CUresult submit_to_all(const char *call, stream *const *queues, size_t count,
                              standin_work *work, task *extra)
{
    for (size_t i = 0; i < count; i++)
        if (queues[i]->capture)
            return capture_add(call, queues, count, work);
    task_list after = {0};
    for (size_t i = 0; i < count; i++)
        STANDIN_TRY(stream_predecessors(call, queues[i], &after));
    STANDIN_PUSH(after, extra);
    task *started = task_start(work, queues[0]->lane, after);
    for (size_t i = 0; i < count; i++)
        task_assign(&queues[i]->tail, started);
    task_assign(&started, NULL);
    return CUDA_SUCCESS;
}

CUresult stream_submit(const char *call, stream *queue, standin_work *work, task *extra)
{
    if (work)
        work->references++;
    const CUresult result = submit_to_all(call, &queue, 1, work, extra);
    work_release(work);
    return result;
}

CUresult standin_submit(const char *call, const CUstream *resolved, size_t count,
                        standin_work *work)
{
    STANDIN_LIST(stream *) queues = {0};
    CUresult result = count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < count; i++)
        if (!STANDIN_PUSH(queues, standin_handle_find(STANDIN_STREAM, resolved[i])))
            result = standin_refuse(CUDA_ERROR_INVALID_HANDLE,
                                    "%s: a stream was destroyed before the launch", call);
    work->references++;
    if (!result)
        result = submit_to_all(call, queues.items, count, work, NULL);
    work_release(work);
    free(queues.items);
    return result;
}

/* Waits for `after` and frees it. */
static void wait_for_all(task_list after)
{
    task *joined = task_start(NULL, 0, after);
    task_wait(joined);
    task_assign(&joined, NULL);
}

CUresult stream_wait(const char *call, stream *queue)
{
    task_list after = {0};
    STANDIN_TRY(stream_predecessors(call, queue, &after));
    wait_for_all(after);
    return CUDA_SUCCESS;
}

static CUresult create(const char *call, CUstream *handle, unsigned flags)
{
    STANDIN_TRY(context_require(call, -1));
    if (flags & ~(unsigned)CU_STREAM_NON_BLOCKING)
        return standin_refuse(CUDA_ERROR_INVALID_VALUE, "%s: unknown flags %#x", call, flags);
    *handle = stream_new(!flags, false)->handle;
    standin_count("streams", 1);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned int Flags)
{
    DRIVER_CALL;
    return create(__func__, phStream, Flags);
}

CUresult cuStreamCreateWithPriority(CUstream *phStream, unsigned int flags, int priority)
{
    DRIVER_CALL;
    (void)priority;
    return create(__func__, phStream, flags);
}

/* Work that is already queued still runs. */
CUresult cuStreamDestroy_v2(CUstream hStream)
{
    DRIVER_CALL;
    stream *dead;
    if (is_default(hStream))
        return standin_refuse(CUDA_ERROR_INVALID_HANDLE, "%s: a default stream cannot be destroyed",
                              __func__);
    STANDIN_TRY(stream_find(__func__, hStream, &dead));
    if (dead->capture)
        return capture_break(dead->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, __func__,
                             "the stream is capturing");
    stream **link = &streams;
    while (*link != dead)
        link = &(*link)->next;
    *link = dead->next;
    lane_users[dead->lane]--;
    task_assign(&dead->tail, NULL);
    standin_handle_drop(hStream);
    standin_count("streams", -1);
    free(dead);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream hStream)
{
    DRIVER_CALL;
    stream *queue;
    task_list after = {0};
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    STANDIN_TRY(capture_forbid_unsafe(__func__));
    STANDIN_TRY(stream_predecessors(__func__, queue, &after));
    bool done = true;
    STANDIN_EACH (earlier, after)
        done = done && task_poll(*earlier);
    free(after.items);
    return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream hStream)
{
    DRIVER_CALL;
    stream *queue;
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    STANDIN_TRY(capture_forbid_unsafe(__func__));
    return stream_wait(__func__, queue);
}

void streams_wait(void)
{
    task_list after = {0};
    for (stream *queue = streams; queue; queue = queue->next)
        if (queue->device == standin_current_device())
            STANDIN_PUSH(after, queue->tail);
    wait_for_all(after);
}

CUresult cuCtxSynchronize(void)
{
    DRIVER_CALL;
    STANDIN_TRY(context_require(__func__, -1));
    for (stream *queue = streams; queue; queue = queue->next)
        if (queue->device == standin_current_device() && queue->capture)
            return capture_break(queue->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, __func__,
                                 "a stream is capturing");
    streams_wait();
    return CUDA_SUCCESS;
}
