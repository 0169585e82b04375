/* Stream capture: work is written into a graph instead of being started. */
#include "driver.h"

static capture *captures;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

capture *capture_find(uint64_t id)
{
    capture *found = captures;
    while (found && found->id != id)
        found = found->next;
    return found;
}

CUresult capture_break(capture *broken, CUresult result, const char *call, const char *reason)
{
    if (broken)
        broken->invalid = true;
    return standin_refuse(result, "%s: %s", call, reason);
}

CUresult capture_forbid_unsafe(const char *call)
{
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return CUDA_SUCCESS;
    for (capture *open = captures; open; open = open->next) {
        const bool forbidden = pthread_equal(open->thread, pthread_self())
                                   ? open->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                                   : open->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                         thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
        if (forbidden)
            return capture_break(open, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, call,
                                 "not allowed during a capture, in this thread's capture mode");
    }
    return CUDA_SUCCESS;
}

CUresult capture_add(const char *call, stream *const *queues, size_t count, standin_work *work)
{
    capture *open = queues[0]->capture;
    for (size_t i = 1; i < count; i++)
        if (queues[i]->capture != open)
            return capture_break(open ? open : queues[i]->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE,
                                 call, "the streams must all be in one capture, or in none");
    if (open->invalid)
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    graph_node node = {.work = work, .lane = queues[0]->lane};
    for (size_t i = 0; i < count; i++)
        STANDIN_PUSH(node.after, queues[i]->node);
    for (size_t i = 0; i < count; i++)
        queues[i]->node = open->recorded->nodes.count;
    if (work) {
        work->references++;
        work->captured = true;
    }
    STANDIN_PUSH(open->recorded->nodes, node);
    return CUDA_SUCCESS;
}

CUresult capture_follow(const char *call, stream *queue, capture *source, size_t node)
{
    if (!source)
        return capture_break(queue->capture, CUDA_ERROR_CAPTURED_EVENT, call,
                             "the event was recorded in a capture that has ended");
    if (queue->legacy)
        return capture_break(source, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, call,
                             "the legacy stream cannot join a capture");
    if (queue->capture && queue->capture != source)
        return capture_break(queue->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE, call,
                             "the event belongs to another capture");
    if (!queue->capture) {
        queue->capture = source;
        queue->node = 0;
        STANDIN_PUSH(source->members, queue);
    }
    STANDIN_TRY(capture_add(call, &queue, 1, NULL));
    STANDIN_PUSH(source->recorded->nodes.items[queue->node].after, node);
    return CUDA_SUCCESS;
}

/* Whether all captured work comes before `last`. */
static bool all_joined(const graph *recorded, size_t last)
{
    bool *reached = standin_alloc(recorded->nodes.count), joined = true;
    reached[last] = true;
    for (size_t i = recorded->nodes.count; i-- > 0;) {
        if (!reached[i] && !recorded->nodes.items[i].is_set_aside) {
            joined = joined && !recorded->nodes.items[i].work;
            continue;
        }
        STANDIN_EACH (earlier, recorded->nodes.items[i].after)
            reached[*earlier] = true;
    }
    free(reached);
    return joined;
}

CUresult cuStreamBeginCapture_v2(CUstream hStream, CUstreamCaptureMode mode)
{
    DRIVER_CALL;
    static uint64_t last_id;
    stream *queue;
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    if (queue->legacy)
        return standin_refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                              "%s: the legacy stream cannot capture", __func__);
    if (queue->capture)
        return standin_refuse(CUDA_ERROR_ILLEGAL_STATE, "%s: the stream is already capturing",
                              __func__);
    capture *open = standin_alloc(sizeof *open);
    *open = (capture){.id = ++last_id,
                      .recorded = standin_alloc(sizeof(graph)),
                      .mode = mode,
                      .thread = pthread_self(),
                      .next = captures};
    open->recorded->device = queue->device;
    STANDIN_PUSH(open->recorded->nodes, (graph_node){0});
    STANDIN_PUSH(open->members, queue);
    captures = queue->capture = open;
    queue->node = 0;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph)
{
    DRIVER_CALL;
    stream *queue;
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    capture *open = queue->capture;
    if (!open)
        return standin_refuse(CUDA_ERROR_ILLEGAL_STATE, "%s: the stream is not capturing",
                              __func__);
    if (open->members.items[0] != queue)
        return capture_break(open, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, __func__,
                             "another stream began the capture");
    if (open->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
        !pthread_equal(open->thread, pthread_self()))
        return capture_break(open, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, __func__,
                             "another thread began the capture");

    CUresult result = open->invalid ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
    if (!result && !all_joined(open->recorded, queue->node))
        result = standin_refuse(CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
                                "%s: a side stream was not joined back", __func__);
    if (result) {
        *phGraph = NULL;
        graph_free(open->recorded);
    } else {
        *phGraph = standin_handle_new(STANDIN_GRAPH, open->recorded);
        standin_count("graphs", 1);
    }
    STANDIN_EACH (member, open->members)
        (*member)->capture = NULL;
    capture **link = &captures;
    while (*link != open)
        link = &(*link)->next;
    *link = open->next;
    free(open->members.items);
    free(open);
    return result;
}

static CUstreamCaptureStatus status_of(const stream *queue)
{
    return !queue->capture           ? CU_STREAM_CAPTURE_STATUS_NONE
           : queue->capture->invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                     : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus)
{
    DRIVER_CALL;
    stream *queue;
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    for (const capture *open = captures; open && queue->legacy; open = open->next)
        STANDIN_EACH (member, open->members)
            if ((*member)->blocking && (*member)->device == queue->device)
                return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    *captureStatus = status_of(queue);
    return CUDA_SUCCESS;
}

/* A node's handle holds its capture and its index. A stream depends on one node, or at first none.
 */
CUresult cuStreamGetCaptureInfo_v3(CUstream hStream, CUstreamCaptureStatus *captureStatus_out,
                                   cuuint64_t *id_out, CUgraph *graph_out,
                                   const CUgraphNode **dependencies_out,
                                   const CUgraphEdgeData **edgeData_out,
                                   size_t *numDependencies_out)
{
    DRIVER_CALL;
    static const CUgraphEdgeData ordinary;
    stream *queue;
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    if (graph_out || !id_out || !dependencies_out || !edgeData_out || !numDependencies_out)
        return standin_refuse(CUDA_ERROR_NOT_SUPPORTED, "%s: this form is not modelled", __func__);
    *captureStatus_out = status_of(queue);
    if (*captureStatus_out != CU_STREAM_CAPTURE_STATUS_ACTIVE)
        return CUDA_SUCCESS;
    *id_out = queue->capture->id;
    queue->reported = (CUgraphNode)(uintptr_t)(queue->capture->id << 32U | queue->node);
    *dependencies_out = &queue->reported;
    *edgeData_out = &ordinary;
    *numDependencies_out = queue->node != 0;
    return CUDA_SUCCESS;
}

CUresult cuStreamUpdateCaptureDependencies_v2(CUstream hStream, CUgraphNode *dependencies,
                                              const CUgraphEdgeData *dependencyData,
                                              size_t numDependencies, unsigned int flags)
{
    DRIVER_CALL;
    (void)dependencyData;
    stream *queue;
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    capture *open = queue->capture;
    if (!open)
        return standin_refuse(CUDA_ERROR_ILLEGAL_STATE, "%s: the stream is not capturing",
                              __func__);
    if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES) {
        open->recorded->nodes.items[queue->node].is_set_aside = true;
        queue->node = 0;
    }
    for (size_t i = 0; i < numDependencies; i++) {
        const uintptr_t handle = (uintptr_t)dependencies[i], node = handle & UINT32_MAX;
        if (handle >> 32U != open->id || node == queue->node)
            return capture_break(open, CUDA_ERROR_INVALID_VALUE, __func__,
                                 "a node is of another graph, or is a dependency already");
        STANDIN_TRY(capture_follow(__func__, queue, open, node));
    }
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    DRIVER_CALL;
    if ((unsigned)*mode > CU_STREAM_CAPTURE_MODE_RELAXED)
        return standin_refuse(CUDA_ERROR_INVALID_VALUE, "%s: unknown mode %d", __func__, *mode);
    const CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}
