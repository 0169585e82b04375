/* The MPI backend, for CPU tensors on any hosts. It uses the MPI that ost_mpi_bind was given.
 *
 * - mpi_backend.c connects and closes. The operations are those of messaging/schedule.h.
 * - communicators.c makes MPI's communicators, and frees them when that is safe.
 * - requests.c tracks MPI's requests, and library.c hides the differences between MPI's ABIs. */
#ifndef OST_BACKENDS_MPI_MPI_BACKEND_H
#define OST_BACKENDS_MPI_MPI_BACKEND_H

#include "comm/backend.h"

extern const ost_backend ost_mpi_backend;

/* Whether MPI is still busy with an operation that was given up. Finalising MPI could then hang. */
bool ost_mpi_has_unfinished_work(void);

#endif
