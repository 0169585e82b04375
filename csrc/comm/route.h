/* Finds whether ranks are node-local, and so which backend carries their CPU tensors. No lock is
 * needed, and only ost_route_await waits. */
#ifndef OST_COMM_ROUTE_H
#define OST_COMM_ROUTE_H

#include "comm/comm.h"

/* The locality of the ranks that `op` involves: its pair, or all members. While that is
 * OST_LOCALITY_UNKNOWN, a rank that has yet to join the job is being asked, and its answer rings
 * the job's bell. */
ost_locality ost_route_locality(ost_comm *comm, const ost_op *op);

/* The backend for `op` on CPU memory, or NULL while that is unknown. */
const ost_backend *ost_route_cpu_backend(ost_comm *comm, const ost_op *op);

/* Waits until it is known for all members. */
OST_CHECKED ost_status ost_route_await(ost_comm *comm, int64_t timeout, ost_waiter *waiter,
                                       const ost_backend **backend, ost_error *error);

/* The OST_ERR_BACKEND for tensors that are routed to a backend that carries none. */
ost_status ost_route_refuse_tensors(const ost_job *job, ost_error *error);

#endif
