/* Runs barriers and object collectives through device memory. */
#include "python/collectives/staging.h"

#include "base/clock.h"
#include "comm/failure.h"
#include "comm/launch.h"
#include "python/errors.h"
#include "python/gil.h"
#include "python/group/locality.h"

/* An object takes two calls and nothing compares them, so a rank that carried on after a failed
 * copy could pair its next call with the rest of its peers' last. */
static ost_status end_group_unless_ok(const ost_request *request, ost_status status,
                                      ost_error *error)
{
    if (status == OST_OK)
        return OST_OK;
    ost_comm *comm = request->comm;
    ost_comm_lock(comm);
    ost_failure_declare(comm, request, error);
    *error = comm->failure;
    ost_comm_unlock(comm);
    return error->status;
}

int ost_py_stage(ost_py_work *work)
{
    ost_request *request = &work->request;
    const ost_kind method = request->op.method;
    if (method != OST_BARRIER && method != OST_BROADCAST_OBJECT &&
        method != OST_ALL_GATHER_OBJECT) {
        ost_py_refuse_host_tensors(request->comm);
        return -1;
    }
    request->backend = request->comm->job->settings.device_backend;
    ost_error error;
    if (ost_py_check(ost_admit(request, &error), &error) < 0)
        return -1;
    PyThreadState *saved = PyEval_SaveThread();
    ost_status status = ost_py_staging_begin(request, &work->staging, &error);
    status = end_group_unless_ok(request, status, &error);
    PyEval_RestoreThread(saved);
    return ost_py_check(status, &error);
}

static ost_status run(ost_py_work *work, ost_waiter *waiter, ost_error *error)
{
    ost_request *request = &work->request;
    OST_TRY(ost_launch(&request, 1, waiter, error));
    const ost_status status = ost_wait(&request, 1, OST_FOREVER, waiter, error);
    if (status == OST_ERR_INTERRUPTED)
        ost_cancel(request, "was interrupted");
    OST_TRY(status);
    return end_group_unless_ok(request, ost_py_staging_fetch(work->staging, error), error);
}

int ost_py_run_staged(ost_py_work *work)
{
    ost_py_waiter waiter = ost_py_waiter_begin();
    ost_error error;
    const ost_status status = run(work, &waiter.base, &error);
    ost_py_waiter_end(&waiter);
    return ost_py_check(status, &error);
}
