/* The version, and error texts. */
#include "library.h"

#include <stdarg.h>

static char last_error[512];

void error_note(bool violation, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    if (violation)
        standin_violation("%s", last_error);
}

ncclResult_t library_enter(const char *call)
{
    const ncclResult_t planted = (ncclResult_t)standin_enter(call);
    return planted ? fail(planted, "%s: planted error", call) : ncclSuccess;
}

ncclResult_t ncclGetVersion(int *version)
{
    *version = STANDIN_NCCL_VERSION;
    return ncclSuccess;
}

/* One buffer for the process, as in NCCL, so it may be stale. */
const char *ncclGetLastError(ncclComm_t comm)
{
    (void)comm;
    return last_error;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    static const char *const texts[] = {
        [ncclSuccess] = "no error",
        [ncclUnhandledCudaError] = "unhandled cuda error",
        [ncclSystemError] = "unhandled system error",
        [ncclInternalError] = "internal error",
        [ncclInvalidArgument] = "invalid argument",
        [ncclInvalidUsage] = "invalid usage",
        [ncclRemoteError] = "remote process exited or there was a network error",
        [ncclInProgress] = "NCCL operation in progress",
    };
    return (size_t)result < sizeof texts / sizeof *texts ? texts[result] : "unknown result code";
}
