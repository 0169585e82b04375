/* The hierarchical all-reduce: through shared memory inside each host, and through the library
 * between hosts.
 *
 * The leaders are the first few local ranks of every host. The tensor is cut into chunks, and each
 * chunk into one slice per leader. A chunk takes three steps:
 *
 * 1. Stage: every member copies the slices of its host's leaders into shared memory.
 * 2. Reduce: each leader reduces its slice, all-reduces the result with the same local rank of the
 *    other hosts, and copies that result into shared memory.
 * 3. Collect: every member copies the results into its output.
 *
 * Two chunks are under way at a time, so that copies and network traffic run together. The library
 * is never given an address in the shared memory, which can therefore be unmapped even if a message
 * cannot be cancelled. */
#ifndef OST_MESSAGING_HIERARCHICAL_H
#define OST_MESSAGING_HIERARCHICAL_H

#include "bootstrap/node_local.h"
#include "messaging/algorithms.h"

/* A zeroed one suits no operation. */
typedef struct {
    ost_node_local node_local;
    bool is_worthwhile;  /* given how the members lie on their hosts */
    const char **inputs; /* scratch, one per local rank */

    /* Chunks are numbered across all operations. These count the chunks that have passed each
     * step. */
    uint64_t staged, reduced, collected;

    /* The operation under way. */
    uint64_t first, end; /* its chunks */
    int32_t leaders;
    bool is_inter_node; /* chunk `reduced` is between hosts, as `inter_node_op` */
    ost_op inter_node_op;
    ost_msg_cursor cursor;
    int idle_polls; /* in a row */
} ost_msg_hierarchy;

/* `hosts` has an entry for each member. Sends nothing, and takes no shared memory until the first
 * operation. Call ost_msg_hierarchy_free even after a failure. */
OST_CHECKED ost_status ost_msg_hierarchy_init(ost_msg_hierarchy *hierarchy,
                                              const ost_transport_params *params,
                                              const uint64_t *hosts, ost_error *error);
void ost_msg_hierarchy_free(ost_msg_hierarchy *hierarchy);

/* Members that make the same call get the same answer, if `is_worthwhile` holds for all of them. */
bool ost_msg_hierarchy_suits(const ost_msg_hierarchy *hierarchy, const ost_op *op);

/* Takes a bounded step with an operation that suits. `inflight` must be idle at its start. */
ost_step ost_msg_hierarchy_advance(ost_msg_hierarchy *hierarchy, ost_msg_inflight *inflight,
                                   const ost_op *op, ost_error *error);

#endif
