#include "comm/drive.h"

#include "base/clock.h"
#include "comm/any_source.h"
#include "comm/connect.h"
#include "comm/device_comparison.h"
#include "comm/failure.h"
#include "comm/liveness.h"
#include "comm/queue.h"
#include "comm/remote_query.h"
#include "comm/strategy_check.h"

/* Waiting for a second communicator's lock could deadlock, and whoever has it drives the lane. */
static bool try_to_lock(ost_comm *comm)
{
    return comm->contenders == 0 && pthread_mutex_trylock(&comm->lock) == 0;
}

static void describe_front(const ost_request *front, int64_t waited, ost_error *cause)
{
    const ost_comm *comm = front->comm;
    char call[192] = "", members[128] = "";
    ost_op_describe(&front->op, call, sizeof call);
    ost_ranks_describe(&comm->members, members, sizeof members);
    ost_error_set(cause, OST_ERR_TIMEOUT,
                  "timed out: under communi_parallel_mode, rank %d waited %g s for its turn behind "
                  "%s on group %s%s%s",
                  comm->job->settings.rank, (double)waited / (double)OST_SECOND, call,
                  front->group_name, *front->group_name ? " " : "", members);
    ost_link_blame_awaited(front->lane->link, front, cause);
    if (cause->culprit_count > 0) {
        ost_error_append(cause, ", which waits for ");
        ost_error_append_culprits(cause);
        ost_wait_chain_explain_timeout(front, cause);
    }
}

/* Needs the front's lock too. */
static ost_step inspect_front(ost_request *request, ost_lane *front, int64_t now, ost_error *cause)
{
    if (!request->stalled_since)
        request->stalled_since = now;
    if (front->head->stalled_since > request->stalled_since)
        request->stalled_since = front->head->stalled_since;
    if (!ost_liveness_is_overdue(front->head, request->stalled_since + request->timeout, now))
        return OST_STEP_BLOCKED;
    describe_front(front->head, request->timeout, cause);
    /* The replies would be stale by the time the front is overdue itself. */
    ost_probe_free(&front->probe);
    return OST_STEP_FAILED;
}

/* Drives the request at the front in place of this one. OST_STEP_FINISHED means that this one may
 * start. Given the time, it fails once the front has stood still for this request's timeout, and
 * blames the ranks that the front waits for. */
static ost_step drive_front(ost_request *request, int64_t now, ost_error *cause)
{
    ost_lane *front = ost_ordering_find_front(request);
    request->awaits_order = front != NULL;
    ost_ordering_publish_waiting(request, request->awaits_order);
    if (!front)
        return OST_STEP_FINISHED;
    ost_comm *comm = front->link->comm;
    ost_step step = OST_STEP_BLOCKED;
    if (try_to_lock(comm)) {
        if (!front->head || ost_lane_drive(front, now))
            step = OST_STEP_ADVANCED;
        else if (now)
            step = inspect_front(request, front, now, cause);
        ost_comm_unlock(comm);
    }
    ost_comm_release(comm);
    return step;
}

bool ost_describe_ordering_timeout(const ost_request *request, int64_t waited, ost_error *cause)
{
    const ost_lane *front = ost_ordering_find_front(request);
    if (!front)
        return false;
    ost_comm *comm = front->link->comm;
    bool described = false;
    if (try_to_lock(comm)) {
        described = front->head != NULL;
        if (described)
            describe_front(front->head, waited, cause);
        ost_comm_unlock(comm);
    }
    ost_comm_release(comm);
    return described;
}

static ost_step advance(ost_link *link, ost_request *request, ost_error *error)
{
    if (link->transport) {
        const ost_step step = link->backend->advance(link->transport, request, error);
        return request->agreement == OST_CALLS_DIFFER ||
                       (step == OST_STEP_BLOCKED && request->agreement != OST_CALLS_AGREE)
                   ? ost_comparison_resolve(request, error)
                   : step;
    }
    if (link->kind == OST_LINK_ANY_SOURCE)
        return ost_any_source_advance(link, error);
    if (ost_connect_advance(link, &request->op, error) != OST_OK)
        return OST_STEP_FAILED;
    if (!link->transport)
        return OST_STEP_BLOCKED;
    /* One rank's dp group can be another's tp group, and would give wrong numbers. */
    request->stalled_since = 0;
    return ost_strategies_compare(link, request, error) == OST_OK ? OST_STEP_ADVANCED
                                                                  : OST_STEP_FAILED;
}

static bool await_order(ost_link *link, ost_request *request, int64_t now)
{
    if (now && ost_failure_check_remote_any(link->comm, link, request))
        return true;
    ost_error cause;
    const ost_step step = drive_front(request, now, &cause);
    if (step == OST_STEP_BLOCKED)
        return false;
    request->stalled_since = 0;
    if (step == OST_STEP_FAILED)
        ost_failure_declare(link->comm, request, &cause);
    return true;
}

bool ost_lane_drive(ost_lane *lane, int64_t now)
{
    ost_link *link = lane->link;
    ost_request *request = lane->head;
    if (!request)
        return false;
    if (!request->begun && ost_failure_check_remote(link, request))
        return true;
    if (request->awaits_order && link->transport)
        return await_order(link, request, now);
    /* Peers' failures are checked for until the rendezvous is complete, and once more after it: a
     * peer may have failed, and have come to the rendezvous for the next epoch. */
    request->begun = link->transport != NULL;
    ost_error cause;
    ost_step step = advance(link, request, &cause);
    /* Step once more after finding trouble: what a peer did before it left must still count. */
    if (step == OST_STEP_BLOCKED && now &&
        ost_failure_inspect(link, request, now, &cause) != OST_OK &&
        (step = advance(link, request, &cause)) == OST_STEP_BLOCKED) {
        if (ost_failure_check_remote_any(link->comm, link, request))
            return true;
        /* A member that has named the call may abort, regroup or exit before its report is here.
         * The wait for that report has a limit of its own. */
        if (request->agreement != OST_CALLS_DIFFER)
            step = OST_STEP_FAILED;
    }
    if (step == OST_STEP_BLOCKED)
        return false;
    request->stalled_since = 0;
    if (step == OST_STEP_FAILED) {
        /* A member that named the call first has closed its history, but has sent its report. */
        if (request->agreement == OST_CALLS_AGREE ||
            !ost_failure_check_remote_any(link->comm, link, request))
            ost_failure_declare(link->comm, request, &cause);
        return true;
    }
    if (lane->probe.replies)
        ost_probe_free(&lane->probe);
    if (step == OST_STEP_ADVANCED) {
        if (lane->stall)
            ost_stall_clear(lane);
    } else {
        link->ready = true;
        if (request->captured)
            link->replay_timeout = request->timeout;
        ost_lane_pop(lane);
    }
    return true;
}

enum { FAST_PATH_BYTES = 16 << 10, AT_ONCE_BYTES = 64, AT_ONCE_POLLS = 8 };

/* Of one part. Where a rank has both sides, they are equal. */
static size_t bytes_of(const ost_op *op)
{
    return (op->send.count | op->recv.count) * op->dtype.size;
}

static bool fits_fast_path(const ost_link *link, const ost_request *request)
{
    const ost_op *op = &request->op;
    return link->backend->has_fast_path && link->ready && link->transport &&
           link->comm->pending == 0 && request->ordering != OST_ORDER_ALWAYS &&
           op->kind != OST_CONNECT && !op->send.parts && !op->recv.parts &&
           bytes_of(op) <= FAST_PATH_BYTES && !ost_failure_has_remote_report(link);
}

bool ost_link_fast_path(ost_link *link, ost_request *request, int polls)
{
    if (!fits_fast_path(link, request))
        return false;
    ost_link_enqueue(link, request);
    request->begun = request->on_fast_path = true;
    ost_error cause;
    ost_step step = link->backend->advance(link->transport, request, &cause);
    /* Only now, while what that step wrote is on its way to the peers. */
    if (request->find_site)
        request->site = request->find_site(request);
    if (OST_CHECKS_ENABLED)
        ost_record_call_posted(link, request);
    int polled = 0;
    while (step == OST_STEP_ADVANCED || (step == OST_STEP_BLOCKED && polled++ < polls)) {
        if (step == OST_STEP_BLOCKED)
            ost_relax();
        step = link->backend->advance(link->transport, request, &cause);
    }
    request->finished_at_once = step == OST_STEP_FINISHED && polled <= AT_ONCE_POLLS &&
                                bytes_of(&request->op) <= AT_ONCE_BYTES;
    if (step == OST_STEP_FAILED)
        ost_failure_declare(link->comm, request, &cause);
    else if (step == OST_STEP_FINISHED)
        ost_lane_pop(request->lane);
    return true;
}

void ost_links_drive(ost_comm *comm)
{
    for (ost_link *link = comm->links; link; link = link->next)
        for (size_t i = 0; i < OST_LENGTH(link->lanes); i++)
            while (ost_lane_drive(&link->lanes[i], ost_now()))
                continue;
}
