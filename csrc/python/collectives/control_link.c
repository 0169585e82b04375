#include "python/collectives/control_link.h"

#include "comm/launch.h"
#include "comm/lifecycle.h"
#include "comm/queue.h"
#include "device/streams.h"
#include "python/errors.h"
#include "python/gil.h"

/* No channel that a program names begins with a zero byte. */
static const char CHANNEL[] = "\0control";

/* The training thread's. They are never freed, since that would wait for every running kernel. */
static struct {
    int32_t device;
    uint64_t *words;
    CUstream stream;
} kept;

static int acquire(const ost_comm *user, ost_comm **comm)
{
    const uint64_t id = ost_comm_id(user->job, &user->members, CHANNEL, sizeof CHANNEL - 1);
    ost_error error;
    return ost_py_check(ost_comm_acquire(user->job, id, &user->members, comm, &error), &error);
}

int ost_control_begin(ost_control *control, ost_py_group *group)
{
    ost_py_work *work = ost_py_work_new(group, &(ost_py_call){.method = OST_BARRIER});
    ost_comm *comm;
    if (!work || acquire(work->request.comm, &comm) < 0) {
        if (work)
            ost_py_work_release(work);
        return -1;
    }
    ost_comm *user = work->request.comm;
    if (!comm->is_control) {
        char options[OST_OPTIONS_BYTES];
        ost_py_device_control_options(user, options);
        ost_comm_configure(comm, options);
        comm->is_control = true;
    }
    user->control_id = comm->id;
    ost_comm_release(user);
    work->request.comm = comm;
    work->request.backend = comm->job->settings.device_backend;
    work->request.group_name = "control link";
    *control = (ost_control){.work = work};
    return 0;
}

static ost_status make_kept(int32_t device, ost_error *error)
{
    void *words;
    OST_TRY(ost_cuda_make_priority_stream(&kept.stream, error));
    OST_TRY(OST_CUDA(error, cuMemAllocHost_v2, &words, OST_CONTROL_WORDS * sizeof *kept.words));
    kept.words = words;
    kept.device = device;
    return OST_OK;
}

ost_status ost_control_prepare(ost_control *control, ost_error *error)
{
    const int32_t device = control->work->request.comm->job->training_device;
    if (!kept.words || kept.device != device) {
        ost_cuda_scope scope;
        kept.words = NULL;
        OST_TRY(ost_cuda_scope_enter_device(device, &scope, error));
        OST_TRY(ost_cuda_scope_leave(&scope, make_kept(device, error)));
    }
    control->words = kept.words;
    return OST_OK;
}

bool ost_control_is_connected(const ost_control *control)
{
    return ost_comm_has_device_link(control->work->request.comm);
}

ost_status ost_control_launch(ost_control *control, size_t count, int64_t timeout,
                              ost_waiter *waiter, ost_error *error)
{
    ost_request *request = &control->work->request;
    ost_request_init(request);
    request->op.kind = OST_ALL_REDUCE;
    request->op.redop = OST_SUM;
    request->op.dtype = ost_dtype_of(OST_UINT64);
    request->op.device = kept.device;
    request->op.send = request->op.recv = (ost_span){.data = (char *)kept.words, .count = count};
    request->stream = kept.stream;
    request->timeout = timeout;
    /* The thread may be capturing a graph on another stream. */
    const CUstreamCaptureMode mode = ost_cuda_begin_relaxed();
    const ost_status status = ost_launch(&request, 1, waiter, error);
    ost_cuda_end_relaxed(mode);
    return status;
}

/* A report from each member to all the others would swamp the store. */
static void abort_silently(ost_comm *comm)
{
    ost_error cause;
    ost_error_set(&cause, OST_ERR_BACKEND, "the control link was aborted");
    ost_comm_lock(comm);
    if (!comm->failed && !comm->closed) {
        comm->failure = cause;
        comm->failed = true;
        ost_links_close(comm, &cause);
    }
    ost_comm_unlock(comm);
}

void ost_control_end(ost_control *control)
{
    ost_request *request = &control->work->request;
    ost_job *job = request->comm->job;
    if (!ost_job_is_inherited(job) && ost_request_is_queued(request))
        abort_silently(request->comm);
    if (ost_request_has_failed(request)) {
        job->refuses_bypass = true;
        kept.words = NULL; /* An aborted kernel may still write to them. */
    }
    ost_py_work_release(control->work);
}

typedef struct {
    uint64_t id;
    bool is_used;
} user_search;

static void find_user(ost_comm *comm, void *context)
{
    user_search *search = context;
    search->is_used |= comm->control_id == search->id && !comm->failed && !comm->closed;
}

int ost_control_close(ost_comm *closed)
{
    user_search search = {.id = closed->control_id};
    if (!search.id || closed->job->stopped || !ost_job_is_training_thread(closed->job) ||
        !ost_comms_visit(closed->job, find_user, &search) || search.is_used)
        return 0;
    ost_comm *comm;
    if (acquire(closed, &comm) < 0)
        return -1;
    ost_py_waiter waiter = ost_py_waiter_begin();
    const bool finished = ost_comm_close(comm, &waiter.base);
    ost_py_waiter_end(&waiter);
    ost_comm_release(comm);
    return finished ? 0 : -1;
}
