/* Captured graphs, and their launch. */
#include "driver.h"

void graph_free(graph *dead)
{
    STANDIN_EACH (node, dead->nodes) {
        work_release(node->work);
        free(node->after.items);
    }
    task_assign(&dead->last_launch, NULL);
    free(dead->nodes.items);
    free(dead);
}

static CUresult graph_find(const char *call, standin_kind kind, const void *handle, graph **found)
{
    if (!(*found = standin_handle_find(kind, handle)))
        return standin_refuse(CUDA_ERROR_INVALID_VALUE, "%s: %p is not a live graph", call, handle);
    return context_require(call, (*found)->device);
}

static CUresult destroy(const char *call, standin_kind kind, const void *handle)
{
    graph *dead;
    STANDIN_TRY(graph_find(call, kind, handle, &dead));
    standin_handle_drop(handle);
    standin_count("graphs", -1);
    graph_free(dead);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
    DRIVER_CALL;
    return destroy(__func__, STANDIN_GRAPH, hGraph);
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec)
{
    DRIVER_CALL;
    return destroy(__func__, STANDIN_GRAPH_EXEC, hGraphExec);
}

/* What cuda.h calls cuGraphInstantiate. */
CUresult cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph hGraph,
                                     unsigned long long flags)
{
    DRIVER_CALL;
    graph *source;
    STANDIN_TRY(graph_find(__func__, STANDIN_GRAPH, hGraph, &source));
    if (flags)
        return standin_refuse(CUDA_ERROR_NOT_SUPPORTED, "%s: flags are not modelled", __func__);
    graph *clone = standin_alloc(sizeof *clone);
    clone->device = source->device;
    STANDIN_EACH (node, source->nodes) {
        graph_node twin = {.work = node->work, .lane = node->lane};
        STANDIN_EACH (earlier, node->after)
            STANDIN_PUSH(twin.after, *earlier);
        if (twin.work)
            twin.work->references++;
        STANDIN_PUSH(clone->nodes, twin);
    }
    *phGraphExec = standin_handle_new(STANDIN_GRAPH_EXEC, clone);
    standin_count("graphs", 1);
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream)
{
    DRIVER_CALL;
    graph *launched;
    stream *queue;
    task_list entry = {0}, started = {0}, leaving = {0};
    STANDIN_TRY(graph_find(__func__, STANDIN_GRAPH_EXEC, hGraphExec, &launched));
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    STANDIN_TRY(stream_predecessors(__func__, queue, &entry));
    STANDIN_PUSH(entry, launched->last_launch);
    STANDIN_PUSH(started, task_start(NULL, 0, entry));
    for (size_t i = 1; i < launched->nodes.count; i++) {
        const graph_node *node = &launched->nodes.items[i];
        task_list after = {0};
        STANDIN_EACH (earlier, node->after)
            STANDIN_PUSH(after, started.items[*earlier]);
        STANDIN_PUSH(started, task_start(node->work, node->lane, after));
    }
    STANDIN_EACH (each, started)
        STANDIN_PUSH(leaving, *each);
    task *last = task_start(NULL, 0, leaving);
    task_assign(&queue->tail, last);
    task_assign(&launched->last_launch, last);
    task_assign(&last, NULL);
    STANDIN_EACH (each, started)
        task_assign(each, NULL);
    free(started.items);
    return CUDA_SUCCESS;
}
