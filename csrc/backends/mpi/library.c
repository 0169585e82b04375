#include "backends/mpi/library.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "backends/mpi/mpi_api.h"
#include "base/symbols.h"

ost_mpi_constants ost_mpi_constant;
const ost_mpi_binding *ost_mpi;

ost_status ost_mpi_bind(const char *path, const ost_mpi_constants *constants, ost_error *error)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    if (!library)
        return ost_fail(error, OST_ERR_BACKEND, "%s is not loaded", path);
    const ost_mpi_binding *binding = constants->handle_bytes == sizeof(int)
                                         ? &ost_mpi_with_int_handles
                                         : &ost_mpi_with_pointer_handles;
    const char *missing = binding->resolve(library, &ost_mpi_constant);
    if (missing)
        return ost_fail(error, OST_ERR_BACKEND,
                        "mpi4py's MPI lacks %s; use one of version 3 or later", missing);
    ost_mpi_constant = *constants;
    ost_mpi = binding;
    return OST_OK;
}

typedef struct {
    OST_MPI_FINALIZE_FUNCTIONS(OST_SYMBOL_FIELD)
} api_type;

static api_type finalizer;
static pid_t owner_pid;

static void finalise(void)
{
    int finalised = 0;
    if (getpid() == owner_pid && finalizer.MPI_Finalized(&finalised) == 0 && !finalised)
        finalizer.MPI_Finalize();
}

ost_status ost_mpi_finalise_at_exit(const char *path, ost_error *error)
{
    static const ost_symbol SYMBOLS[] = {OST_MPI_FINALIZE_FUNCTIONS(OST_SYMBOL_ROW)};
    void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    if (!library || ost_symbols_resolve(library, SYMBOLS, OST_LENGTH(SYMBOLS), &finalizer))
        return ost_fail(error, OST_ERR_BACKEND, "%s has no MPI to finalise", path);
    owner_pid = getpid();
    return atexit(finalise) == 0 ? OST_OK : ost_fail_memory(error);
}

ost_status ost_mpi_check(int code, const char *action, ost_error *error)
{
    if (code == 0)
        return OST_OK;
    char text[OST_MESSAGE_BYTES];
    if (ost_mpi->describe(code, text) == ost_mpi_constant.error_truncate)
        return ost_fail(error, OST_ERR_MISMATCH, OST_MSG_UNCHECKED_MISMATCH "%s", text);
    return ost_fail(error, OST_ERR_BACKEND, "MPI failed %s: %s", action, text);
}
