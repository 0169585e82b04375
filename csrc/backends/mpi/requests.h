/* MPI as a message-passing library: the requests that one operation has in flight. */
#ifndef OST_BACKENDS_MPI_REQUESTS_H
#define OST_BACKENDS_MPI_REQUESTS_H

#include "backends/mpi/library.h"

typedef struct {
    ost_mpi_handle request;
    int sender, expected; /* a receive's peer position and bytes; `sender` is -1 otherwise */
} ost_mpi_pending;

/* Set the first block of fields and zero the rest. */
typedef struct {
    ost_msg_inflight inflight;
    const ost_mpi_handle *comm;

    ost_mpi_pending *pending;
    int capacity, finished;
} ost_mpi_requests;

/* For an ost_mpi_requests. A message of the wrong size is a mismatch. */
extern const ost_msg_library ost_mpi_library;

/* Cancels what MPI allows to be cancelled, and frees the set. Returns false if a request stays in
 * flight: then the memory that the operation uses must never be freed. */
bool ost_mpi_requests_cancel(ost_mpi_requests *requests);

#endif
