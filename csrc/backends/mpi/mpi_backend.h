/* Host memory on any hosts, through the MPI that ost_mpi_bind was given. */
#ifndef OST_BACKENDS_MPI_MPI_BACKEND_H
#define OST_BACKENDS_MPI_MPI_BACKEND_H

#include "comm/backend.h"

extern const ost_backend ost_mpi_backend;

/* Whether MPI is still busy with something that was given up. Finalising it could then hang. */
bool ost_mpi_has_unfinished_work(void);

#endif
