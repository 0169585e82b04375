/* The CUDA driver's functions and contexts. ost_cuda_resolve_device or ost_cuda_locate must have
 * loaded the driver. */
#ifndef OST_DEVICE_DRIVER_H
#define OST_DEVICE_DRIVER_H

#include <stdbool.h>

#include "base/symbols.h"
#include "device/driver_api.h"

typedef struct {
    OST_CUDA_FUNCTIONS(OST_SYMBOL_FIELD)
    OST_CUDA_GRAPH_FUNCTIONS(OST_SYMBOL_FIELD)
    bool has_graph_functions;
} ost_cuda_api;

extern ost_cuda_api ost_cuda;

OST_CHECKED ost_status ost_cuda_check(CUresult result, const char *function, ost_error *error);

/* Calls a driver function and evaluates to its status. */
#define OST_CUDA(error, function, ...) \
    ost_cuda_check(ost_cuda.function(__VA_ARGS__), #function, error)

/* A device's primary context, which is the one that frameworks use. It is never released. */
OST_CHECKED ost_status ost_cuda_context(int32_t device, CUcontext *context, ost_error *error);

/* Makes `context` this thread's, and returns what to pass to ost_cuda_leave. A failure shows in the
 * next call that needs the context. */
CUcontext ost_cuda_enter(CUcontext context);
void ost_cuda_leave(CUcontext context, CUcontext previous);

/* Lets this thread make calls that would otherwise invalidate a graph that is being captured
 * anywhere in the process. Returns what to pass to ost_cuda_end_relaxed. */
CUstreamCaptureMode ost_cuda_begin_relaxed(void);
void ost_cuda_end_relaxed(CUstreamCaptureMode previous);

/* Both of the above: a stretch of code in which a context is current and capture mode is relaxed.
 */
typedef struct {
    CUcontext context, previous;
    CUstreamCaptureMode mode;
} ost_cuda_scope;

ost_cuda_scope ost_cuda_scope_enter(CUcontext context);
OST_CHECKED ost_status ost_cuda_scope_enter_device(int32_t device, ost_cuda_scope *scope,
                                                   ost_error *error);
/* Returns `status`. */
ost_status ost_cuda_scope_leave(const ost_cuda_scope *scope, ost_status status);

#endif
