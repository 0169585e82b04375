/* The binding for MPICH, and for the libraries that share its ABI. */
typedef int HANDLE;
#define BINDING ost_mpi_with_int_handles
#include "backends/mpi/binding.h"
