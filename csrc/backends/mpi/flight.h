/* The MPI requests that one operation has in flight, and the memory of ours that they use. */
#ifndef OST_BACKENDS_MPI_FLIGHT_H
#define OST_BACKENDS_MPI_FLIGHT_H

#include "backends/mpi/library.h"
#include "comm/backend.h"

typedef struct {
    ost_mpi_handle request;
    int sender, expected; /* of a receive: a position, and bytes; else -1 */
} ost_mpi_pending;

/* Set the first block of fields and zero the rest. */
typedef struct {
    const ost_transport_params *params;
    ost_mpi_handle comm;

    /* If not NULL, sends and receives name their peers by an index into these positions. */
    const int32_t *team;
    ost_mpi_pending *pending;
    int capacity, started, finished;
    char *scratch;
    size_t scratch_bytes;
} ost_mpi_flight;

OST_CHECKED ost_status ost_mpi_flight_add(ost_mpi_flight *flight, const ost_mpi_call *call,
                                          ost_error *error);

/* Sizes must fit in an int. */
OST_CHECKED ost_status ost_mpi_flight_send(ost_mpi_flight *flight, const void *data, size_t bytes,
                                           int32_t to, int tag, ost_error *error);
OST_CHECKED ost_status ost_mpi_flight_receive(ost_mpi_flight *flight, void *data, size_t bytes,
                                              int32_t from, int tag, ost_error *error);

/* OST_STEP_FINISHED once nothing is in flight. A message of the wrong size is a mismatch. */
ost_step ost_mpi_flight_test(ost_mpi_flight *flight, ost_error *error);

/* Makes `scratch` at least this large. Its contents are kept. Nothing may be in flight. */
OST_CHECKED ost_status ost_mpi_flight_reserve(ost_mpi_flight *flight, size_t bytes,
                                              ost_error *error);

/* Takes back what MPI allows. False if something stays in flight: then all memory that the
 * operation uses must live for ever. */
bool ost_mpi_flight_end(ost_mpi_flight *flight);

#endif
