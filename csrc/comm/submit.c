#include "comm/submit.h"

#include "base/clock.h"
#include "comm/drive.h"
#include "comm/failure.h"
#include "comm/liveness.h"
#include "comm/queue.h"
#include "comm/remote_query.h"
#include "comm/route.h"
#include "comm/stalls.h"
#include "comm/unhandled.h"

/* A peer on another core usually answers within the spin. Yielding costs little on a free core and
 * is the fastest hand-over on a shared one. After that, a wake-up's delay no longer matters. */
static const int64_t SPIN = 5 * OST_MICROSECOND;
static const int64_t YIELD = 2 * OST_MILLISECOND;
/* Long enough for a piece of a large message, which stands still whenever this rank sleeps. */
static const int64_t POLLED_YIELD = 50 * OST_MILLISECOND;

static ost_status refuse(const ost_request *request, ost_error *error)
{
    ost_error_prefix_group(request->comm, request->group_name, ost_rules[request->op.method].name,
                           error);
    return error->status;
}

ost_status ost_admit(const ost_request *request, ost_error *error)
{
    const ost_comm *comm = request->comm;
    if (ost_job_check(comm->job, error) != OST_OK)
        return refuse(request, error);
    if (comm->failed)
        return ost_failure_get(comm, error);
    if (comm->closed) {
        ost_error_set(error, OST_ERR_BACKEND, "the group was closed in the meantime");
        return refuse(request, error);
    }
    const int32_t device = request->op.device, bound = comm->device;
    if (device >= 0 && bound >= 0 && device != bound) {
        ost_error_set(error, OST_ERR_VALUE,
                      "the tensors are on CUDA device %d, but this rank uses the group on device "
                      "%d; move them there, or use another channel or joined group for this device",
                      device, bound);
        return refuse(request, error);
    }
    const ost_backend *inter_node = comm->job->bootstrap.inter_node_backend;
    if (inter_node && inter_node->objects_only && device == OST_CPU &&
        ost_op_has_tensors(&request->op) &&
        ost_route_cpu_backend(request->comm, &request->op) == inter_node) {
        ost_route_refuse_tensors(comm->job, error);
        return refuse(request, error);
    }
    return OST_OK;
}

ost_status ost_lock_and_admit(const ost_request *request, ost_link **link, ost_error *error)
{
    ost_comm *comm = request->comm;
    if (ost_job_is_inherited(comm->job)) {
        ost_job_fail_stopped(comm->job, error);
        refuse(request, error);
        return OST_ERR_BACKEND;
    }
    ost_comm_lock(comm);
    ost_status status = ost_admit(request, error);
    if (status == OST_OK && (status = ost_link_find(request, link, error)) != OST_OK)
        refuse(request, error);
    if (status != OST_OK)
        ost_comm_unlock(comm);
    else if (request->op.device >= 0)
        comm->device = request->op.device;
    return status;
}

static ost_status post(ost_request *request, int polls, ost_error *error)
{
    ost_link *link;
    OST_TRY(ost_lock_and_admit(request, &link, error));
    if (!ost_link_fast_path(link, request, polls)) {
        if (request->find_site)
            request->site = request->find_site(request);
        ost_link_append(link, request);
        if (request->lane->head == request)
            ost_lane_drive(request->lane, 0);
    }
    ost_comm_unlock(request->comm);
    return OST_OK;
}

ost_status ost_post(ost_request *request, ost_error *error)
{
    return post(request, 0, error);
}

void ost_hand_to_progress(ost_request *request)
{
    if (!ost_request_is_queued(request))
        return;
    ost_comm *comm = request->comm;
    ost_comm_lock(comm);
    /* Whoever drives an earlier request goes on to this one, or hands it over. */
    if (comm->pending > 0)
        ost_progress_register(&comm->job->progress, comm, request->lane->head == request);
    ost_comm_unlock(comm);
}

ost_status ost_outcome(const ost_request *request, ost_error *error)
{
    return ost_request_has_failed(request) ? ost_failure_get(request->comm, error) : OST_OK;
}

static void give_up(ost_comm *comm, const ost_request *request, const ost_error *cause)
{
    ost_failure_declare(comm, request, cause);
    /* The program knows: it has asked for this, or is about to get an exception. */
    ost_unhandled_note_raised(comm->failure.unhandled);
}

static void blame_self(const ost_comm *comm, const char *why, ost_error *cause)
{
    ost_error_set(cause, OST_ERR_INTERRUPTED, "rank %d %s", comm->job->settings.rank, why);
    ost_error_blame(cause, comm->job->settings.rank);
}

void ost_cancel(ost_request *request, const char *why)
{
    ost_comm_lock(request->comm);
    if (ost_request_is_queued(request)) {
        ost_error cause;
        blame_self(request->comm, why, &cause);
        give_up(request->comm, request, &cause);
    }
    ost_comm_unlock(request->comm);
}

void ost_abort_with(ost_comm *comm, const ost_error *cause)
{
    if (ost_job_is_inherited(comm->job))
        return;
    ost_comm_lock(comm);
    if (!comm->closed)
        give_up(comm, NULL, cause);
    ost_comm_unlock(comm);
}

void ost_abort(ost_comm *comm)
{
    ost_error cause;
    blame_self(comm, "aborted the group", &cause);
    ost_abort_with(comm, &cause);
}

bool ost_find_cause(ost_comm *comm, ost_error *cause)
{
    if (ost_job_is_inherited(comm->job))
        return false;
    ost_comm_lock(comm);
    if (!comm->closed)
        ost_failure_check_remote_any(comm, NULL, NULL);
    const bool has_failed = comm->failed;
    ost_comm_unlock(comm);
    if (has_failed) {
        *cause = comm->failure;
        cause->unhandled = 0;
        memmove(cause->message, cause->message + comm->cause_at,
                sizeof cause->message - comm->cause_at);
    }
    return has_failed;
}

typedef struct {
    ost_request *const *requests;
    size_t count;
    int64_t limit;
    int64_t expired_at; /* 0 until the limit is reached */
    bool advanced;
    bool over;
    /* Of any link's backend. With neither, other threads do the work, and need the core. */
    bool needs_polling, has_fast_path;
    ost_blocked_thread blocked;
} wait_state;

static void time_out(const ost_lane *lane, int64_t waited)
{
    ost_error cause;
    if (!lane->head->awaits_order || !lane->link->transport)
        ost_liveness_describe_timeout(lane->link, lane->head, waited, &cause);
    else if (!ost_describe_ordering_timeout(lane->head, waited, &cause))
        return;
    ost_failure_declare(lane->link->comm, lane->head, &cause);
}

static void note_backend(wait_state *wait, const ost_backend *backend)
{
    wait->needs_polling |= backend->needs_polling;
    wait->has_fast_path |= backend->has_fast_path;
}

/* The progress thread leaves a lane to its waiters, so they drive it even once their own receive
 * has moved on. A receive that moves out of it may be one that only the progress thread drives. */
static bool drive_any_source(wait_state *wait, ost_lane *lane, int64_t armed_at)
{
    ost_comm *comm = lane->link->comm;
    const bool advanced = ost_lane_drive(lane, armed_at);
    if (advanced && comm->is_registered)
        ost_progress_register(&comm->job->progress, comm, true);
    note_backend(wait, lane->link->backend);
    return advanced;
}

/* Also once the request has finished: nobody else drives what was posted behind it meanwhile. */
static void drive(wait_state *wait, ost_request *request, int64_t armed_at)
{
    ost_comm_lock(request->comm);
    bool advanced = request->first_lane->link->kind == OST_LINK_ANY_SOURCE &&
                    drive_any_source(wait, request->first_lane, armed_at);
    ost_lane *lane = request->lane;
    if (lane->link->kind != OST_LINK_ANY_SOURCE)
        advanced |= ost_lane_drive(lane, armed_at);
    wait->advanced |= advanced;
    note_backend(wait, lane->link->backend);
    if (wait->expired_at && !advanced && ost_request_is_queued(request) &&
        !ost_wait_chain_awaits_stacks(lane->head, wait->expired_at, ost_now()))
        time_out(lane, wait->limit);
    ost_comm_unlock(request->comm);
}

static ost_status drive_all(wait_state *wait, int64_t armed_at, ost_error *error)
{
    wait->advanced = false;
    wait->over = true;
    for (size_t i = 0; i < wait->count; i++) {
        ost_request *request = wait->requests[i];
        if (request->comm->pending > 0)
            drive(wait, request, armed_at);
        if (ost_request_is_queued(request))
            wait->over = false;
        else
            OST_TRY(ost_outcome(request, error));
    }
    return OST_OK;
}

static ost_status wait_loop(wait_state *wait, ost_waiter *waiter, ost_error *error)
{
    const ost_job *job = wait->requests[0]->comm->job;
    ost_backoff backoff = {.bell = job->bell, .crowding = job->crowding};
    for (size_t i = 0; i < wait->count; i++)
        if (wait->requests[i]->backend->on_device)
            backoff.wakeup = OST_WAKEUP_TIMER;
    waiter->thread_count = job->peers ? &job->record->threads : NULL;
    int64_t start = 0;
    for (;;) {
        OST_TRY(drive_all(wait, backoff.armed_at, error));
        if (wait->over)
            return OST_OK;
        if (wait->needs_polling) {
            backoff.wakeup = OST_WAKEUP_POLL;
            backoff.spin = SPIN;
            backoff.yield = POLLED_YIELD;
        } else if (wait->has_fast_path) {
            backoff.spin = SPIN;
            backoff.yield = YIELD;
        } else if (backoff.wakeup == OST_WAKEUP_TIMER) {
            backoff.yield = YIELD;
        }
        ost_backoff_step(&backoff, wait->advanced);
        if (!backoff.now)
            continue;
        /* What it is about to sleep for may be the work of a thread that needs the GIL. */
        if (backoff.armed_at)
            waiter->on_slow_call(waiter);
        start = start ? start : backoff.now;
        wait->expired_at = backoff.now - start >= wait->limit ? start + wait->limit : 0;
        if (!ost_waiter_tick(waiter, backoff.now))
            return ost_fail(error, OST_ERR_INTERRUPTED, "the wait was interrupted");
        if (waiter->asked == backoff.now && waiter->started != backoff.now)
            ost_blocked_thread_publish(&wait->blocked, wait->requests, wait->count);
    }
}

/* Requests that were posted behind the awaited one go back to the progress thread. */
static void stop_driving(ost_request *request)
{
    request->first_lane->waiters--;
    ost_comm *comm = request->comm;
    if (comm->pending == 0)
        return;
    ost_comm_lock(comm);
    if (comm->is_registered && (request->lane->head || request->first_lane->head))
        ost_progress_register(&comm->job->progress, comm, !request->backend->on_device);
    ost_comm_unlock(comm);
}

ost_status ost_wait(ost_request *const *requests, size_t count, int64_t limit, ost_waiter *waiter,
                    ost_error *error)
{
    bool any_queued = false;
    for (size_t i = 0; i < count; i++) {
        if (!ost_request_is_queued(requests[i]))
            OST_TRY(ost_outcome(requests[i], error));
        else if (ost_job_is_inherited(requests[i]->comm->job))
            return ost_admit(requests[i], error);
        else
            any_queued = true;
    }
    if (!any_queued)
        return OST_OK;
    for (size_t i = 0; i < count; i++)
        requests[i]->first_lane->waiters++;
    wait_state wait = {.requests = requests, .count = count, .limit = limit};
    const ost_status status = wait_loop(&wait, waiter, error);
    waiter->thread_count = NULL;
    if (wait.blocked.shown)
        ost_blocked_thread_clear(&wait.blocked);
    for (size_t i = 0; i < count; i++)
        stop_driving(requests[i]);
    return status;
}

ost_status ost_run(ost_request *request, ost_waiter *waiter, ost_error *error)
{
    enum { POLLS = 64 }; /* about two microseconds */
    OST_TRY(post(request, request->comm->job->crowding->shares_core ? 0 : POLLS, error));
    if (!ost_request_is_queued(request))
        return ost_outcome(request, error);
    const ost_status status = ost_wait(&request, 1, OST_FOREVER, waiter, error);
    if (status == OST_ERR_INTERRUPTED)
        ost_cancel(request, "was interrupted");
    return status;
}
