#include "device/graphs.h"

#include <stdlib.h>

struct ost_cuda_position {
    size_t count;
    CUgraphEdgeData *edges; /* behind the nodes */
    CUgraphNode nodes[];
};

/* Its arrays are the driver's, and last until the next call on the stream. */
typedef struct {
    cuuint64_t capture;
    const CUgraphNode *nodes;
    const CUgraphEdgeData *edges;
    size_t count;
} dependencies;

static bool find_dependencies(CUstream stream, dependencies *found)
{
    CUstreamCaptureStatus status;
    return ost_cuda.has_graph_functions &&
           ost_cuda.cuStreamGetCaptureInfo_v3(stream, &status, &found->capture, NULL, &found->nodes,
                                              &found->edges, &found->count) == OST_CU_SUCCESS &&
           status == OST_CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

ost_cuda_position *ost_cuda_position_save(CUstream stream)
{
    dependencies now;
    if (!find_dependencies(stream, &now))
        return NULL;
    ost_cuda_position *saved =
        calloc(1, sizeof *saved + now.count * (sizeof(CUgraphNode) + sizeof *now.edges));
    if (!saved)
        return NULL;
    saved->count = now.count;
    saved->edges = (CUgraphEdgeData *)(saved->nodes + now.count);
    for (size_t i = 0; i < now.count; i++) {
        saved->nodes[i] = now.nodes[i];
        if (now.edges)
            saved->edges[i] = now.edges[i];
    }
    return saved;
}

ost_status ost_cuda_rewind(CUstream stream, ost_cuda_position *position, ost_error *error)
{
    const bool is_empty = position->count == 0;
    return OST_CUDA(error, cuStreamUpdateCaptureDependencies_v2, stream,
                    is_empty ? NULL : position->nodes, is_empty ? NULL : position->edges,
                    position->count, OST_CU_STREAM_SET_CAPTURE_DEPENDENCIES);
}

ost_graph_node ost_cuda_last_node(CUstream stream)
{
    dependencies now;
    if (!find_dependencies(stream, &now) || now.count != 1)
        return (ost_graph_node){0};
    return (ost_graph_node){.capture = now.capture, .node = now.nodes[0]};
}

ost_status ost_cuda_follow_node(CUstream stream, ost_graph_node node, bool *follows,
                                ost_error *error)
{
    dependencies now;
    *follows = node.node && find_dependencies(stream, &now) && now.capture == node.capture;
    if (!*follows)
        return OST_OK;
    for (size_t i = 0; i < now.count; i++)
        if (now.nodes[i] == node.node)
            return OST_OK;
    return OST_CUDA(error, cuStreamUpdateCaptureDependencies_v2, stream, &(CUgraphNode){node.node},
                    NULL, 1, OST_CU_STREAM_ADD_CAPTURE_DEPENDENCIES);
}

void ost_cuda_join_branch(int32_t device, CUstream stream, ost_graph_node node, CUstream live)
{
    ost_cuda_scope scope;
    ost_error ignored; /* the end of the capture reports it */
    if (ost_cuda_scope_enter_device(device, &scope, &ignored) != OST_OK)
        return;
    dependencies now;
    bool follows;
    const bool is_capturing = find_dependencies(live, &now) && now.capture == node.capture;
    ost_cuda_scope_leave(
        &scope, is_capturing ? ost_cuda_follow_node(stream, node, &follows, &ignored) : OST_OK);
}
