#include "backends/nccl/library.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "backends/nccl/nccl_backend.h"

typedef ost_nccl_api api_type;
static const ost_symbol SYMBOLS[] = {OST_NCCL_FUNCTIONS(OST_SYMBOL_ROW)};
static const ost_symbol TRANSFER_SYMBOLS[] = {OST_NCCL_TRANSFER_FUNCTIONS(OST_SYMBOL_ROW)};
static const ost_symbol OPTIONAL_SYMBOLS[] = {OST_NCCL_OPTIONAL_FUNCTIONS(OST_SYMBOL_ROW)};
static const char SONAME[] = "libnccl.so.2";

ost_nccl_api ost_nccl;
static int loaded_version;

int ost_nccl_version(void)
{
    return loaded_version;
}

ost_status ost_nccl_check(ncclResult_t result, const char *action, ost_error *error)
{
    if (result == OST_NCCL_SUCCESS || result == OST_NCCL_IN_PROGRESS)
        return OST_OK;
    const char *detail = ost_nccl.ncclGetLastError(NULL);
    return ost_fail(error, OST_ERR_BACKEND, "NCCL %d.%d.%d failed %s with error %u, %s%s%s",
                    OST_NCCL_VERSION_PARTS(loaded_version), action, result,
                    ost_nccl.ncclGetErrorString(result), detail && *detail ? ": " : "",
                    detail ? detail : "");
}

ost_status ost_nccl_check_remote(ncclResult_t result, const char *action, ost_error *error)
{
    const ost_status status = ost_nccl_check(result, action, error);
    return result == OST_NCCL_REMOTE_ERROR || result == OST_NCCL_SYSTEM_ERROR ? OST_ERR_PEER_LOST
                                                                              : status;
}

bool ost_nccl_saw_duplicate_gpu(void)
{
    const char *detail = ost_nccl.ncclGetLastError(NULL);
    return detail && strstr(detail, "uplicate GPU");
}

/* The first copy to be loaded serves every later request for its name, torch's included. So one
 * that is there is reused, and a wheel's comes before the system's, which may be older. */
static void *open_library(const char *named, const char *bundled, ost_error *error)
{
    if (*named) {
        ost_error_set(error, OST_ERR_BACKEND,
                      "cannot load the NCCL that ORTHOSTRAT_NCCL_LIBRARY names:");
        return ost_library_open(named, error);
    }
    ost_error_set(error, OST_ERR_BACKEND,
                  "cannot load NCCL; install the nvidia-nccl wheel for your CUDA version, or set "
                  "ORTHOSTRAT_NCCL_LIBRARY to the library's path. Tried:\n  a copy that is loaded "
                  "already: there is none%s",
                  *bundled ? "" : "\n  nvidia/nccl/lib on Python's path: there is none");
    void *library = dlopen(SONAME, RTLD_NOW | RTLD_NOLOAD);
    if (!library && *bundled)
        library = ost_library_open(bundled, error);
    return library ? library : ost_library_open(SONAME, error);
}

static bool load_native_transfers(void *library, int version)
{
    enum { FIRST_UNFIT_VERSION = 23100 };
    return version < FIRST_UNFIT_VERSION && !getenv("NCCL_CHECK_MODE") &&
           !ost_symbols_resolve(library, TRANSFER_SYMBOLS, OST_LENGTH(TRANSFER_SYMBOLS), &ost_nccl);
}

static ost_status read_ranks_per_id(ost_error *error)
{
    enum { AS_IN_TORCH = 128 };
    const char *text = getenv("ORTHOSTRAT_NCCL_RANKS_PER_ID");
    char *end = NULL;
    const long long ranks = text && *text ? strtoll(text, &end, 10) : AS_IN_TORCH;
    if ((end && *end) || ranks < 1 || ranks > INT32_MAX)
        return ost_fail(error, OST_ERR_VALUE,
                        "ORTHOSTRAT_NCCL_RANKS_PER_ID must be a positive integer, not '%.32s'",
                        text);
    ost_nccl.ranks_per_id = (int32_t)ranks;
    return OST_OK;
}

ost_status ost_nccl_load(const char *named, const char *bundled, ost_error *error)
{
    if (loaded_version)
        return OST_OK;
    OST_TRY(read_ranks_per_id(error));
    void *library = open_library(named, bundled, error);
    if (!library)
        return OST_ERR_BACKEND;
    const char *missing = ost_symbols_resolve(library, SYMBOLS, OST_LENGTH(SYMBOLS), &ost_nccl);
    int version = 0;
    if (!missing)
        ost_nccl.ncclGetVersion(&version);
    if (version < OST_NCCL_OLDEST_VERSION)
        return ost_fail(error, OST_ERR_BACKEND,
                        "%s is not NCCL %d.%d.%d or later%s%s; install a newer one",
                        *named ? named : SONAME, OST_NCCL_VERSION_PARTS(OST_NCCL_OLDEST_VERSION),
                        missing ? ": it lacks " : "", missing ? missing : "");
    for (size_t i = 0; i < OST_LENGTH(OPTIONAL_SYMBOLS); i++)
        ost_symbols_resolve(library, &OPTIONAL_SYMBOLS[i], 1, &ost_nccl);
    ost_nccl.has_native_transfers = load_native_transfers(library, version);
    loaded_version = version;
    return OST_OK;
}
