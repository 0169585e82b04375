/* Hands requests to the core: CPU requests to comm/submit.h, and CUDA requests to comm/launch.h. */
#include "python/collectives/dispatch.h"

#include "base/clock.h"
#include "comm/failure.h"
#include "comm/launch.h"
#include "op/aliasing.h"
#include "python/collectives/blocking.h"
#include "python/collectives/bypass.h"
#include "python/collectives/in_flight.h"
#include "python/collectives/observer.h"
#include "python/collectives/staging.h"
#include "python/collectives/task.h"
#include "python/errors.h"
#include "python/gil.h"
#include "python/group/locality.h"
#include "python/job/job.h"

static bool is_on_device(const ost_request *request)
{
    return request->op.device != OST_CPU;
}

static int log_work(const ost_py_work *work)
{
    const ost_request *request = &work->request;
    char call[192] = "";
    ost_op_describe(&request->op, call, sizeof call);
    ost_error line;
    ost_error_set(&line, OST_OK, "on %s", ost_py_guess_backend(request));
    ost_error_prefix_group(request->comm, request->group_name, call, &line);
    PyObject *result =
        PyObject_CallFunction(ost_py_job_log, "N", PyUnicode_FromFormat("%s", line.message));
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static ost_status run_alone(ost_request *request, ost_waiter *waiter, ost_error *error)
{
    const ost_op *op = &request->op;
    if (!ost_rules[op->kind].pairwise || op->root != op->position || request->comm->pending > 0)
        return ost_run(request, waiter, error);
    OST_TRY(ost_admit(request, error));
    ost_error_set(error, OST_ERR_VALUE,
                  "peer %d is this rank, so the call would wait for ever; post both sides in one "
                  "batch, or the first with sync_op=False",
                  op->root);
    ost_error_prefix_group(request->comm, request->group_name, ost_rules[op->method].name, error);
    return OST_ERR_VALUE;
}

/* The first `on_host` of the requests are on CPU memory. */
static ost_status run_together(ost_request *const *requests, size_t count, size_t on_host,
                               bool sync, ost_waiter *waiter, ost_error *error)
{
    for (size_t i = 0; i < count; i++)
        OST_TRY(ost_admit(requests[i], error));
    OST_TRY(ost_progress_start(&requests[0]->comm->job->progress, error));
    ost_status status = OST_OK;
    for (size_t i = 0; status == OST_OK && i < on_host; i++)
        status = ost_post(requests[i], error);
    if (status == OST_OK && on_host < count) {
        for (size_t i = 0; i < on_host; i++)
            ost_hand_to_progress(requests[i]);
        status = ost_launch(requests + on_host, count - on_host, waiter, error);
    }
    if (status == OST_OK && sync)
        status = ost_wait(requests, on_host, OST_FOREVER, waiter, error);
    /* After a failure on one group, the requests of other groups run to their end. */
    for (size_t i = 0; i < on_host; i++) {
        if (status == OST_ERR_INTERRUPTED && requests[i]->first_lane)
            ost_cancel(requests[i], "was interrupted");
        ost_hand_to_progress(requests[i]);
    }
    return status;
}

static ost_status check_aliasing(ost_request *const *requests, size_t count, ost_error *error)
{
    const ost_op **ops = calloc(count, sizeof(ost_op *));
    if (!ops)
        return ost_fail_memory(error);
    for (size_t i = 0; i < count; i++)
        ops[i] = &requests[i]->op;
    const ost_status status = ost_aliasing_check(ops, count, error);
    free(ops);
    if (status == OST_ERR_VALUE)
        ost_error_set(error, status,
                      "in sends and receives that are posted together, a tensor that is "
                      "received into may not share memory with any other");
    return status;
}

static ost_status run_many(ost_py_work *const *works, size_t count, bool sync, ost_waiter *waiter,
                           ost_error *error)
{
    ost_request *few[8];
    ost_request **requests = count <= OST_LENGTH(few) ? few : calloc(count, sizeof(ost_request *));
    if (!requests)
        return ost_fail_memory(error);
    size_t on_host = 0;
    for (size_t i = 0; i < count; i++)
        on_host += !is_on_device(&works[i]->request);
    size_t next[2] = {0, on_host};
    for (size_t i = 0; i < count; i++) {
        ost_request *request = &works[i]->request;
        request->overlaps = !sync;
        requests[next[is_on_device(request)]++] = request;
    }
    ost_status status = count > 1 ? check_aliasing(requests, count, error) : OST_OK;
    if (status == OST_OK)
        status = run_together(requests, count, on_host, sync, waiter, error);
    if (requests != few)
        free(requests);
    return status;
}

static inline int before_posting(const ost_py_work *work)
{
    if (ost_py_job_log && log_work(work) < 0)
        return -1;
    return ost_py_newest_in_flight && !is_on_device(&work->request) ? ost_py_in_flight_check(work)
                                                                    : 0;
}

static inline int check_locality(const ost_py_work *work)
{
    return work->request.comm->wants_one_host ? ost_py_check_locality(work->group) : 0;
}

/* The common case: one blocking call on CPU memory. */
static int dispatch_one(ost_py_work *work)
{
    if (before_posting(work) < 0)
        return -1;
    if (!ost_op_has_tensors(&work->request.op) && ost_py_may_bypass(work)) {
        ost_py_work_set_sites(&work, 1);
        return ost_py_run_bypassing(work) < 0 ? -1 : check_locality(work);
    }
    work->request.find_site = work->request.site ? NULL : ost_py_find_site;
    ost_py_waiter waiter = ost_py_waiter_begin();
    ost_error error;
    const ost_status status = run_alone(&work->request, &waiter.base, &error);
    ost_py_waiter_end(&waiter);
    if (ost_py_check(status, &error) < 0)
        return -1;
    ost_py_work_drop_tensors(work);
    return check_locality(work);
}

/* Not inlined, as its frame would slow the common case. */
__attribute__((noinline)) static int dispatch_any(ost_py_work *const *works, size_t count,
                                                  bool sync)
{
    ost_py_work_set_sites(works, count);
    for (size_t i = 0; i < count; i++)
        if (before_posting(works[i]) < 0)
            return -1;
    if (sync && works[0]->staging)
        return ost_py_run_staged(works[0]);
    ost_py_waiter waiter = ost_py_waiter_begin();
    ost_error error;
    const ost_status status = run_many(works, count, sync, &waiter.base, &error);
    ost_py_waiter_end(&waiter);
    if (ost_py_check(status, &error) < 0)
        return -1;
    for (size_t i = 0; i < count; i++) {
        const bool on_host = !is_on_device(&works[i]->request);
        if (sync && (on_host || ost_py_work_follows_allocator(works[i])))
            ost_py_work_drop_tensors(works[i]);
        else if (on_host)
            ost_py_in_flight_add(works[i]);
    }
    for (size_t i = 0; i < count; i++)
        if (check_locality(works[i]) < 0)
            return -1;
    return 0;
}

static inline int dispatch(ost_py_work *const *works, size_t count, bool sync)
{
    const ost_request *first = &works[0]->request;
    const void **entered = NULL;
    if (sync && ost_py_blocking_begin(works[0]->group, first->comm, first->op.method,
                                      is_on_device(first), &entered) < 0)
        return -1;
    const int result = count == 1 && sync && !is_on_device(first)
                           ? dispatch_one(works[0])
                           : dispatch_any(works, count, sync);
    ost_py_blocking_end(entered);
    return result;
}

int ost_py_dispatch(ost_py_work *const *works, size_t count, bool sync)
{
    if (count == 0)
        return 0;
    const bool is_observed = ost_py_observer != NULL;
    if (is_observed && ost_py_observe_post(works, count, sync, ost_py_task_new) < 0)
        return -1;
    const int result = dispatch(works, count, sync);
    return is_observed ? ost_py_observe_return(result) : result;
}
