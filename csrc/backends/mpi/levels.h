/* An all-reduce in two levels: in shared memory inside each host, and by MPI between hosts.
 *
 * The tensor goes in windows, and each window is cut into one slice per carrier. Carriers are the
 * members in the first few seats of every host. A window takes three steps:
 *
 * 1. Every member offers the carriers of its host their slices, in shared memory.
 * 2. Each carrier reduces its slice, all-reduces that with its counterparts on the other hosts, and
 *    puts the result in shared memory.
 * 3. Every member collects the results.
 *
 * Two windows are under way at a time, so the copying overlaps the network. MPI is never shown the
 * shared memory, which can therefore go even if a message cannot be taken back. */
#ifndef OST_BACKENDS_MPI_LEVELS_H
#define OST_BACKENDS_MPI_LEVELS_H

#include "backends/mpi/algorithms.h"
#include "bootstrap/node_local.h"

/* Zeroed, it suits no operation. */
typedef struct {
    ost_node_local node_local;
    bool are_worthwhile; /* for members that lie so on their hosts */
    const char **inputs; /* scratch, one per seat */

    /* Windows are numbered on through all operations. These count those that have had each step. */
    uint64_t offered, carried, collected;

    /* The operation under way. */
    uint64_t first, end; /* its windows */
    int32_t carriers;
    bool is_crossing; /* window `carried` is between hosts, as `crossing` */
    ost_op crossing;
    ost_mpi_cursor cursor;
    int idle_polls; /* in a row */
} ost_mpi_levels;

/* Sends nothing, and takes no shared memory until the first operation. Even after a failure,
 * ost_mpi_levels_free is due. */
OST_CHECKED ost_status ost_mpi_levels_init(ost_mpi_levels *levels,
                                           const ost_transport_params *params, ost_error *error);
void ost_mpi_levels_free(ost_mpi_levels *levels);

/* All members of an agreed call get the same answer, if they find the levels worthwhile. */
bool ost_mpi_levels_suit(const ost_mpi_levels *levels, const ost_op *op);

/* Takes a bounded step with an operation that suits. `flight` must be idle at its start. */
ost_step ost_mpi_levels_advance(ost_mpi_levels *levels, ost_mpi_flight *flight, const ost_op *op,
                                ost_error *error);

#endif
