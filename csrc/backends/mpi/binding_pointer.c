/* The binding for Open MPI, and for the standard ABI. */
typedef void *HANDLE;
#define BINDING ost_mpi_with_pointer_handles
#include "backends/mpi/binding.h"
