#include "comm/launch.h"

#include <stdlib.h>

#include "comm/device_comparison.h"
#include "comm/drive.h"
#include "comm/failure.h"
#include "comm/ordering.h"
#include "comm/queue.h"

typedef enum { CONNECT, COMPARE } purpose;

/* Makes a request that connects, or compares calls, and that must finish before `request` is
 * launched. */
static void make_preliminary(ost_request *preliminary, const ost_request *request, purpose to)
{
    ost_request_init(preliminary);
    preliminary->op = request->op;
    preliminary->comm = request->comm;
    preliminary->group_name = request->group_name;
    preliminary->timeout = request->timeout;
    preliminary->strategy = request->strategy;
    preliminary->site = request->site;
    preliminary->compare_only = to == COMPARE;
    preliminary->backend =
        to == COMPARE ? request->comm->job->settings.cpu_backend : request->backend;
    if (to == CONNECT)
        preliminary->op.kind = OST_CONNECT;
}

static ost_status find_readiness(const ost_request *request, bool *ready, ost_error *error)
{
    ost_link *link;
    OST_TRY(ost_lock_and_admit(request, &link, error));
    *ready = link->ready;
    ost_comm_unlock(request->comm);
    return OST_OK;
}

/* All are posted before any is awaited, so the order in which peers list theirs cannot matter. */
static ost_status run_preliminaries(ost_request *const *requests, size_t count, purpose to,
                                    ost_waiter *waiter, ost_error *error)
{
    ost_request *preliminaries = calloc(count, sizeof *preliminaries);
    ost_request **list = calloc(count, sizeof(ost_request *));
    ost_status status = preliminaries && list ? OST_OK : ost_fail_memory(error);
    size_t posted = 0;
    for (size_t i = 0; status == OST_OK && i < count; i++) {
        if (to == COMPARE && !requests[i]->comm->job->settings.check_before_launch)
            continue;
        /* On a ready link it would only queue behind what the device is running. */
        bool ready = false;
        if (to == CONNECT)
            status = find_readiness(requests[i], &ready, error);
        if (status != OST_OK || ready)
            continue;
        make_preliminary(list[posted] = &preliminaries[posted], requests[i], to);
        if ((status = ost_post(list[posted], error)) == OST_OK)
            posted++;
    }
    if (status == OST_OK)
        status = ost_wait(list, posted, OST_FOREVER, waiter, error);
    for (size_t i = 0; i < posted; i++)
        ost_cancel(list[i], status == OST_ERR_INTERRUPTED
                                ? "was interrupted"
                                : "gave up after a failure on another group");
    free(preliminaries);
    free(list);
    return status;
}

static bool is_with_itself(const ost_request *request)
{
    return ost_rules[request->op.kind].pairwise && request->op.root == request->op.position;
}

static ost_status connect_all(ost_request *const *requests, size_t count, ost_waiter *waiter,
                              ost_error *error)
{
    bool ready = true;
    for (size_t i = 0; ready && i < count; i++)
        OST_TRY(find_readiness(requests[i], &ready, error));
    if (ready)
        return OST_OK;
    OST_TRY(run_preliminaries(requests, count, CONNECT, waiter, error));
    if (requests[0]->op.size > 1 && !is_with_itself(requests[0]))
        ost_job_note_training_thread(requests[0]->comm->job, requests[0]->op.device);
    return OST_OK;
}

static ost_status accept(ost_request *request, ost_error *error)
{
    ost_link *link;
    OST_TRY(ost_lock_and_admit(request, &link, error));
    ost_comm *comm = request->comm;
    ost_status status = OST_OK;
    if (!ost_failure_check_remote(link, request)) {
        ost_link_append(link, request);
        ost_comparison_add(link, request);
        if ((status = link->backend->accept(link->transport, request, error)) == OST_OK)
            ost_progress_register(&comm->job->progress, comm, false);
        else
            ost_failure_declare(comm, request, error);
    }
    if (comm->failed)
        status = ost_failure_get(comm, error);
    ost_comm_unlock(comm);
    return status;
}

/* A launch that fails may have started any part of its requests, so it ends all their groups. */
static ost_status fail_all(ost_request *const *requests, size_t count, ost_error *error)
{
    const ost_request *first_failed = requests[0];
    for (size_t i = count; i-- > 0;)
        if (requests[i]->comm->failed)
            first_failed = requests[i];
    for (size_t i = 0; i < count; i++) {
        ost_comm_lock(requests[i]->comm);
        ost_failure_declare(requests[i]->comm, requests[i], error);
        ost_comm_unlock(requests[i]->comm);
    }
    return ost_failure_get(first_failed->comm, error);
}

/* Nothing that is launched later could complete half of a rank's message to itself. */
static ost_status check_both_sides(const ost_request *request, ost_request *const *requests,
                                   size_t count, ost_error *error)
{
    int64_t balance = 0;
    for (size_t i = 0; i < count; i++)
        if (requests[i]->comm == request->comm && is_with_itself(requests[i]))
            balance += requests[i]->op.kind == OST_SEND ? 1 : -1;
    if (balance == 0)
        return OST_OK;
    ost_error_set(error, OST_ERR_VALUE,
                  "peer %d is this rank; with CUDA tensors, post both sides in one batch",
                  request->op.root);
    ost_error_prefix_group(request->comm, request->group_name, ost_rules[request->op.method].name,
                           error);
    return OST_ERR_VALUE;
}

/* A group is bound to a device only by its first launch, so ost_admit cannot see this. */
static ost_status check_one_device(const ost_request *request, ost_request *const *requests,
                                   size_t count, ost_error *error)
{
    for (size_t i = 0; i < count; i++) {
        if (requests[i]->comm != request->comm || requests[i]->op.device == request->op.device)
            continue;
        ost_error_set(error, OST_ERR_VALUE,
                      "the batch has tensors on CUDA devices %d and %d, but a rank uses a group "
                      "on one device; use another channel for the second",
                      request->op.device, requests[i]->op.device);
        ost_error_prefix_group(request->comm, request->group_name,
                               ost_rules[request->op.method].name, error);
        return OST_ERR_VALUE;
    }
    return OST_OK;
}

/* The progress thread ends a wait that lasts too long: whichever request it fails leaves the
 * queue. */
static bool has_followed(void *context)
{
    ost_request *request = context;
    const ost_request *earlier = ost_ordering_lock_earlier(request);
    if (!earlier)
        return true;
    ost_comm *comm = earlier->comm;
    ost_error error;
    const ost_step step = request->backend->order_after(request, earlier, &error);
    ost_comm_unlock(comm);
    ost_comm_release(comm);
    if (step == OST_STEP_FAILED) {
        ost_comm_lock(request->comm);
        ost_failure_declare(request->comm, request, &error);
        ost_comm_unlock(request->comm);
    }
    return step != OST_STEP_BLOCKED;
}

/* Makes the first request of a launch run on the device after the previous ordered request, once
 * that one has been launched. If that cannot be done, the communicator fails. No lock is held. */
static void follow_earlier(ost_request *request, ost_waiter *waiter)
{
    if (!ost_waiter_poll(waiter, has_followed, request))
        ost_cancel(request, "was interrupted");
}

/* A captured request runs only when its graph does, so nothing can wait for it. */
static void leave_order_queue(ost_request *request)
{
    ost_comm_lock(request->comm);
    if (request->is_ordered)
        ost_ordering_dequeue(request, false);
    ost_comm_unlock(request->comm);
}

static ost_status launch(ost_request *const *requests, size_t count, bool check, ost_waiter *waiter,
                         ost_error *error)
{
    if (check && requests[0]->op.kind != OST_CONNECT)
        OST_TRY(run_preliminaries(requests, count, COMPARE, waiter, error));
    OST_TRY(connect_all(requests, count, waiter, error));
    if (requests[0]->op.kind == OST_CONNECT)
        return OST_OK;

    const ost_backend *backend = requests[0]->backend;
    for (size_t i = 0; i < count; i++) {
        const ost_status status = accept(requests[i], error);
        if (status == OST_OK)
            continue;
        for (size_t accepted = 0; accepted < i; accepted++)
            ost_cancel(requests[accepted], "gave up after a failure on another group");
        /* Their transports are closed now, so this only lets go of them. */
        ost_error ignored;
        if (i > 0)
            backend->launch(requests, i, waiter, &ignored);
        return status;
    }
    const bool is_ordered = requests[0]->ordering != OST_ORDER_NEVER;
    if (is_ordered)
        follow_earlier(requests[0], waiter);
    if (backend->launch(requests, count, waiter, error) != OST_OK)
        return fail_all(requests, count, error);
    for (size_t i = 0; is_ordered && i < count; i++)
        if (requests[i]->captured)
            leave_order_queue(requests[i]);
    for (size_t i = 0; i < count; i++)
        OST_TRY(ost_outcome(requests[i], error));
    return OST_OK;
}

/* This comes before the peers can learn of the call, so a failure leaves the group as it was. */
static ost_status provide_scratch(ost_request *request, ost_error *error)
{
    const size_t bytes = request->scratch ? 0 : request->backend->scratch_bytes(&request->op);
    if (bytes == 0)
        return OST_OK;
    const ost_status status = request->backend->allocate_scratch(request, bytes, error);
    request->owns_scratch = status == OST_OK;
    if (status == OST_OK)
        return OST_OK;
    ost_error_append(error, "; nothing was sent, so the call can be made again");
    ost_error_prefix_group(request->comm, request->group_name, ost_rules[request->op.method].name,
                           error);
    return status;
}

ost_status ost_launch(ost_request *const *requests, size_t count, ost_waiter *waiter,
                      ost_error *error)
{
    bool check = false;
    for (size_t i = 0; i < count; i++) {
        ost_job *job = requests[i]->comm->job;
        check |= job->settings.check_before_launch;
        requests[i]->owns_scratch = false;
        OST_TRY(ost_admit(requests[i], error));
        OST_TRY(ost_progress_start(&job->progress, error));
        if (is_with_itself(requests[i]))
            OST_TRY(check_both_sides(requests[i], requests, count, error));
        if (requests[i]->comm->device == OST_ANY_DEVICE)
            OST_TRY(check_one_device(requests[i], requests, count, error));
    }
    ost_status status = OST_OK;
    for (size_t i = 0; status == OST_OK && i < count; i++)
        status = provide_scratch(requests[i], error);
    if (status == OST_OK)
        status = launch(requests, count, check, waiter, error);
    for (size_t i = 0; status != OST_OK && i < count; i++)
        if (requests[i]->owns_scratch)
            requests[i]->backend->free_scratch(requests[i]);
    return status;
}

ost_status ost_order_after(ost_request *request, void *stream, ost_error *error)
{
    ost_comm *comm = request->comm;
    if (!ost_request_is_queued(request) && !request->captured)
        return ost_outcome(request, error);
    if (ost_job_is_inherited(comm->job))
        return ost_admit(request, error);
    ost_status status = OST_OK;
    ost_comm_lock(comm);
    request->was_awaited = true;
    if (ost_request_is_queued(request) || request->captured)
        status = request->backend->make_stream_wait(request, stream, error);
    ost_comm_unlock(comm);
    return status == OST_OK ? ost_outcome(request, error) : status;
}

bool ost_test(ost_request *request)
{
    ost_comm *comm = request->comm;
    if (ost_request_is_queued(request) && request->backend->on_device &&
        !ost_job_is_inherited(comm->job)) {
        ost_comm_lock(comm);
        while (ost_request_is_queued(request) && ost_lane_drive(request->lane, 0))
            continue;
        ost_comm_unlock(comm);
    }
    return !ost_request_is_queued(request);
}
