/* Makes MPI's communicators, and frees those of closed links once that is safe.
 *
 * MPI gives a freed communicator's context id to a later one, which would then receive any message
 * that was still on its way. A member cannot know at its own close whether a peer has begun a call
 * that it has not, and closing may wait for nobody. So closing only retires the communicator. The
 * next time that all its members connect a link, of any group, they compare what they did on it.
 * They free it if all had finished the same calls. Any thread may call. */
#ifndef OST_BACKENDS_MPI_COMMUNICATORS_H
#define OST_BACKENDS_MPI_COMMUNICATORS_H

#include "backends/mpi/library.h"
#include "comm/backend.h"

typedef struct ost_mpi_comm {
    ost_mpi_handle handle;
    /* Its user sets these two before retiring it. */
    bool is_busy;    /* a call has begun on this member, and has not finished */
    uint64_t digest; /* of the calls that were not compared; see op/digest.h */

    struct ost_mpi_comm *next;
    ost_mpi_handle world;
    uint64_t id; /* random, and equal on the members */
    int size, position, tag;
    int ranks[]; /* in `world` */
} ost_mpi_comm;

/* Calls no MPI. NULL if memory runs out. */
ost_mpi_comm *ost_mpi_comm_new(const ost_transport_params *params);

/* Sets `handle`, and leaves `wish` true only if it was so on every member. It blocks until all
 * members have called it, and returns MPI's error code. */
int ost_mpi_comm_connect(ost_mpi_comm *comm, bool *wish);

/* Takes over the communicator, connected or not. Calls no MPI. */
void ost_mpi_comm_retire(ost_mpi_comm *comm);

#endif
