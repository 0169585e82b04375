/* The MPI requests that one operation has in flight, and the scratch memory that they use. */
#ifndef OST_BACKENDS_MPI_INFLIGHT_H
#define OST_BACKENDS_MPI_INFLIGHT_H

#include "backends/mpi/library.h"
#include "comm/backend.h"

typedef struct {
    ost_mpi_handle request;
    int sender, expected; /* a receive's peer position and bytes; `sender` is -1 otherwise */
} ost_mpi_pending;

/* Set the first block of fields and zero the rest. */
typedef struct {
    const ost_transport_params *params;
    ost_mpi_handle comm;

    /* If not NULL, sends and receives name their peers by an index into these positions. */
    const int32_t *participants;
    ost_mpi_pending *pending;
    int capacity, started, finished;
    char *scratch;
    size_t scratch_bytes;
} ost_mpi_inflight;

OST_CHECKED ost_status ost_mpi_inflight_add(ost_mpi_inflight *inflight, const ost_mpi_call *call,
                                            ost_error *error);

/* Sizes must fit in an int. */
OST_CHECKED ost_status ost_mpi_inflight_send(ost_mpi_inflight *inflight, const void *data,
                                             size_t bytes, int32_t to, int tag, ost_error *error);
OST_CHECKED ost_status ost_mpi_inflight_receive(ost_mpi_inflight *inflight, void *data,
                                                size_t bytes, int32_t from, int tag,
                                                ost_error *error);

/* OST_STEP_FINISHED once nothing is in flight. A message of the wrong size is a mismatch. */
ost_step ost_mpi_inflight_test(ost_mpi_inflight *inflight, ost_error *error);

/* Makes `scratch` at least this large. Its contents are kept. Nothing may be in flight. */
OST_CHECKED ost_status ost_mpi_inflight_reserve(ost_mpi_inflight *inflight, size_t bytes,
                                                ost_error *error);

/* Cancels what MPI allows to be cancelled, and frees the set. Returns false if a request stays in
 * flight: then the memory that the operation uses must never be freed. */
bool ost_mpi_inflight_cancel(ost_mpi_inflight *inflight);

#endif
