/* The MPI backend, for CPU tensors on any hosts. It uses the MPI that ost_mpi_bind was given.
 *
 * - mpi_backend.c takes each request through its phases: digest, comparison, data.
 * - communicators.c makes MPI's communicators, and frees them when that is safe.
 * - comparison.c compares the members' calls.
 * - algorithms.c chooses an operation's algorithm, and holds those that reduce nothing. It derives
 *   sends and receives from the collective's row in op/op.c, so a new collective needs code here
 *   only if that row cannot describe it.
 * - reductions.c and hierarchical.c hold the algorithms that reduce.
 * - inflight.c tracks MPI's requests, and library.c hides the differences between MPI's ABIs. */
#ifndef OST_BACKENDS_MPI_MPI_BACKEND_H
#define OST_BACKENDS_MPI_MPI_BACKEND_H

#include "comm/backend.h"

extern const ost_backend ost_mpi_backend;

/* Whether MPI is still busy with an operation that was given up. Finalising MPI could then hang. */
bool ost_mpi_has_unfinished_work(void);

#endif
