/* CUDA streams and events. Any thread may call. */
#ifndef OST_DEVICE_STREAMS_H
#define OST_DEVICE_STREAMS_H

#include "device/driver.h"

/* Makes `later` wait for the work that is queued on `earlier`, without blocking the CPU. It does
 * nothing if only `later` is capturing. */
OST_CHECKED ost_status ost_cuda_order_streams(int32_t device, void *earlier, void *later,
                                              ost_error *error);

/* True also if the driver cannot tell. */
bool ost_cuda_may_be_capturing(int32_t device, void *stream);

/* The rest need the device's context current. */

/* Makes `waiting` wait for the work that is queued on `awaited`, whether they capture or not. */
OST_CHECKED ost_status ost_cuda_wait_for_stream(CUstream waiting, CUstream awaited,
                                                ost_error *error);

OST_CHECKED ost_status ost_cuda_is_capturing(CUstream stream, bool *capturing, ost_error *error);

/* Makes a non-blocking stream of the highest priority, so that the computation that it overlaps
 * does not delay it. */
OST_CHECKED ost_status ost_cuda_make_priority_stream(CUstream *stream, ost_error *error);

/* Makes an event without timing, unless `*event` is one already. */
OST_CHECKED ost_status ost_cuda_ensure_event(CUevent *event, ost_error *error);

#endif
