/* Branches in a graph that is being captured.
 *
 * Work is captured on a stream as usual, and the stream is then rewound to what it depended on
 * before. That leaves the work on a branch. Unlike a second stream, a branch need not be joined
 * before the capture ends: a launch of the graph waits for it in any case.
 *
 * Everything here needs the stream's context. */
#ifndef OST_DEVICE_GRAPHS_H
#define OST_DEVICE_GRAPHS_H

#include "comm/request.h"
#include "device/driver.h"

/* What a capturing stream's next work would depend on. */
typedef struct ost_cuda_position ost_cuda_position;

/* NULL if the driver is too old for branches, or on any failure. The caller frees it. */
ost_cuda_position *ost_cuda_position_save(CUstream stream);
OST_CHECKED ost_status ost_cuda_rewind(CUstream stream, ost_cuda_position *position,
                                       ost_error *error);

/* The node behind all that the stream has captured. Its `node` is NULL unless there is just one. */
ost_graph_node ost_cuda_last_node(CUstream stream);

/* Makes the stream's next work depend on `node` too, if the stream is in that node's capture.
 * `follows` says whether it is. */
OST_CHECKED ost_status ost_cuda_follow_node(CUstream stream, ost_graph_node node, bool *follows,
                                            ost_error *error);

/* Makes `stream` follow a node that it has captured, if `live` is still in that capture. After the
 * capture, `stream` may have been destroyed. This one enters the device's context itself. */
void ost_cuda_join_branch(int32_t device, CUstream stream, ost_graph_node node, CUstream live);

#endif
