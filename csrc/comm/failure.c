#include "comm/failure.h"

#include <inttypes.h>

#include "base/clock.h"
#include "comm/device_comparison.h"
#include "comm/liveness.h"
#include "comm/queue.h"
#include "comm/record_hooks.h"
#include "comm/remote_query.h"
#include "comm/unhandled.h"
#include "diagnose/member_sites.h"

static void translate_remote_error(const ost_comm *comm, const ost_error *posted, int32_t reporter,
                                   ost_error *cause)
{
    *cause = *posted;
    if (posted->status == OST_ERR_MISMATCH || posted->status == OST_ERR_TIMEOUT ||
        posted->status == OST_ERR_PEER_LOST)
        return;
    /* The fault is local to the reporter. To this rank, the reporter is a member that left. */
    ost_error_set(cause, OST_ERR_PEER_LOST, "rank %d left the group: %s", reporter,
                  posted->message);
    cause->names_call = posted->names_call;
    ost_error_blame(cause, reporter);
    ost_wait_chain_explain_loss(comm, cause);
}

static bool read_control_block(const ost_link *link, ost_error *cause)
{
    int32_t reporter;
    const ost_error *posted = ost_shm_rendezvous_failure(&link->shm_rendezvous, &reporter);
    if (posted)
        translate_remote_error(link->comm, posted, reporter, cause);
    return posted != NULL;
}

static bool read_report(ost_comm *comm, ost_error *cause)
{
    const uint64_t reports = comm->peers ? ost_peers_count_reports(comm->peers) : 0;
    if (reports == comm->reports_seen)
        return false;
    ost_report report;
    const bool found = ost_peers_find_report(comm->peers, comm->id, comm->epoch, &report);
    if (found)
        translate_remote_error(comm, &report.cause, report.reporter, cause);
    else
        comm->reports_seen = reports;
    return found;
}

/* Sets `where` to the link whose control block holds the failure, or to NULL. */
static bool read_any(ost_comm *comm, const ost_link **where, ost_error *cause)
{
    /* Read first, as a peer writes its control blocks before it sends a report. */
    const bool reported = read_report(comm, cause);
    if (*where && read_control_block(*where, cause))
        return true;
    for (*where = comm->links; *where; *where = (*where)->next)
        if (read_control_block(*where, cause))
            return true;
    return reported;
}

ost_status ost_failure_inspect(ost_link *link, ost_request *request, int64_t now, ost_error *cause)
{
    const ost_link *where = link;
    if (read_any(link->comm, &where, cause))
        return cause->status;
    if (!request->stalled_since)
        request->stalled_since = now;
    else if (link->histories && link->kind == OST_LINK_SHM)
        OST_TRY(ost_comparison_inspect(request->lane, request->number, cause));
    return ost_liveness_inspect(link, request, now, cause);
}

void ost_error_prefix_group(const ost_comm *comm, const char *group_name, const char *call,
                            ost_error *error)
{
    char members[128] = "";
    ost_ranks_describe(&comm->members, members, sizeof members);
    ost_error_prepend(error, "%s%sgroup %s%s%s, rank %d: ", call, *call ? " on " : "", group_name,
                      *group_name ? " " : "", members, comm->job->settings.rank);
}

/* Which kinds of call a failure ends. */
typedef struct {
    bool has_returned; /* a call that had returned */
    bool is_dropped;   /* one that nobody can wait for */
    bool is_needed;    /* one other than a receive whose task was never waited for */
    bool taints_device;
} affected_calls;

static void add_request(affected_calls *affected, const ost_request *request)
{
    const ost_op *op = &request->op;
    const bool is_launched = request->backend->on_device && ost_op_has_tensors(op);
    const bool is_unused = request->overlaps && !request->was_awaited;
    const bool is_dropped = !(request->state & OST_HELD_BY_CALLER);
    affected->is_dropped |= is_dropped;
    affected->has_returned |= request->overlaps || is_launched;
    affected->is_needed |= op->kind != OST_RECV || !is_unused;
    affected->taints_device |= is_launched && ost_op_receives(op, op->position) &&
                               (request->overlaps ? request->was_awaited : is_dropped);
}

static affected_calls find_affected_calls(const ost_comm *comm, const ost_error *cause)
{
    /* Replays, and calls that finished before they were compared, are in no lane. */
    const bool is_late = cause->is_late && comm->device >= 0;
    affected_calls affected = {is_late, is_late && comm->pending == 0, is_late, is_late};
    for (const ost_link *link = comm->links; link; link = link->next) {
        if (link->replay_timeout)
            affected.has_returned = affected.is_dropped = affected.taints_device = true;
        for (size_t i = 0; i < OST_LENGTH(link->lanes); i++)
            for (const ost_request *each = link->lanes[i].head; each; each = each->next)
                add_request(&affected, each);
    }
    return affected;
}

static void note_if_unhandled(ost_comm *comm, const ost_error *cause)
{
    const affected_calls affected = find_affected_calls(comm, cause);
    if (affected.is_dropped)
        comm->job->settings.print_failure(&comm->failure);
    /* Programs post a receive for a message that may never come, and leave it at their end. And one
     * member may outlive the others without replaying its graphs. */
    const bool is_left_over =
        !affected.is_needed && (cause->status == OST_ERR_PEER_LOST || comm->job->stopped);
    if (affected.has_returned)
        comm->failure.unhandled = ost_unhandled_add(
            &comm->failure,
            (ost_unhandled_kind){.group = comm->id,
                                 .fails_exit = !is_left_over,
                                 .refuses_saves = affected.is_dropped || !is_left_over,
                                 .taints_device = affected.taints_device,
                                 .was_printed = affected.is_dropped});
}

static void notify_over_oob(const ost_comm *comm, const ost_error *cause)
{
    const ost_oob_header report = {
        .type = OST_OOB_FAILURE, .tag = comm->id, .values = {comm->epoch}};
    for (int32_t i = 0; comm->job->oob && i < comm->members.size; i++) {
        const int32_t rank = ost_ranks_at(&comm->members, i);
        if (!ost_peers_bell(comm->peers, rank))
            ost_oob_send(comm->job->oob, rank, report, cause, sizeof *cause);
    }
}

void ost_failure_announce(const ost_comm *comm, const ost_error *cause)
{
    if (comm->peers &&
        ost_peers_end_epoch(comm->peers, comm->id, comm->epoch, &comm->members, cause))
        notify_over_oob(comm, cause);
}

/* A peer that learns of the failure elsewhere than on the request's link is in another call, which
 * is not the one at fault. */
static void notify_peers(ost_comm *comm, const ost_request *request, const char *call,
                         const ost_error *cause)
{
    ost_error passed_on = *cause;
    if (request && !cause->names_call) {
        ost_error_append(&passed_on, "; that was in %s of rank %d", call, comm->job->settings.rank);
        ost_site_describe(&comm->job->record->lines, request->site, " at ", passed_on.message,
                          sizeof passed_on.message);
        passed_on.names_call = true;
    }
    const ost_link *own = request && request->lane ? request->lane->link : NULL;
    for (ost_link *link = comm->links; link; link = link->next)
        ost_shm_rendezvous_leave(&link->shm_rendezvous, link == own ? cause : &passed_on);
    ost_failure_announce(comm, &passed_on);
}

/* The call about which the members' sites tell most. */
static ost_own_call find_call_at_fault(const ost_comm *comm, const ost_request *request,
                                       const ost_error *cause)
{
    const ost_link *on_device = comm->device_routes.whole;
    if (cause->late_call && on_device)
        return (ost_own_call){.link = on_device->serial, .number = cause->late_call};
    if (!request || !request->lane)
        return (ost_own_call){0};
    const ost_link *link = request->lane->link;
    return (ost_own_call){.link = link->serial,
                          .lane = request->op.kind == OST_RECV,
                          .number = request->number,
                          .is_named = true,
                          .was_compared = cause->status == OST_ERR_MISMATCH && !cause->names_call &&
                                          link->ready && link->backend->has_fast_path};
}

/* Puts this rank's site before the communicator's error, and the other members' behind it. */
static void add_sites(ost_comm *comm, const ost_request *request, const ost_error *cause)
{
    char site[OST_SITE_TEXT_BYTES] = "";
    if (request)
        ost_site_describe(&comm->job->record->lines, request->site, "", site, sizeof site);
    if (*site)
        ost_error_prepend(&comm->failure, "%s: ", site);
    if (comm->peers && (request || cause->is_late)) {
        const ost_own_call call = find_call_at_fault(comm, request, cause);
        ost_member_sites_explain(comm->peers, comm->job->settings.rank, &call, &comm->failure);
    }
}

void ost_failure_declare(ost_comm *comm, const ost_request *request, const ost_error *cause)
{
    if (comm->failed)
        return;
    /* A first member that failed to create the segment knows the real cause, whatever ended its
     * wait. */
    if (request && request->lane && request->lane->link->shm_rendezvous.next_refused)
        cause = &request->lane->link->shm_rendezvous.shortage;
    ost_error mismatch;
    if (request && request->lane && cause->status != OST_ERR_MISMATCH &&
        ost_comparison_explain(request, &mismatch) != OST_OK)
        cause = &mismatch;
    char call[192] = "";
    if (request) {
        ost_op_describe(&request->op, call, sizeof call);
        if (request->number)
            ost_text_append(call, sizeof call, ", call %" PRIu64, request->number);
    }
    comm->failure = *cause;
    comm->failure.unhandled = 0;
    ost_error_prefix_group(comm, request ? request->group_name : "", call, &comm->failure);
    add_sites(comm, request, cause);
    const char *cause_text = strstr(comm->failure.message, cause->message);
    comm->cause_at = cause_text ? (size_t)(cause_text - comm->failure.message) : 0;
    ost_record_comm_failed(comm, request);
    note_if_unhandled(comm, cause);
    comm->failed = true;
    notify_peers(comm, request, call, cause);
    ost_links_close(comm, cause);
}

ost_status ost_failure_get(const ost_comm *comm, ost_error *error)
{
    ost_record_failure_raised(comm);
    *error = comm->failure;
    return error->status;
}

bool ost_failure_has_remote_report(const ost_link *link)
{
    const ost_comm *comm = link->comm;
    int32_t reporter;
    return ost_shm_rendezvous_failure(&link->shm_rendezvous, &reporter) ||
           (comm->peers && ost_peers_count_reports(comm->peers) != comm->reports_seen);
}

bool ost_failure_check_remote(ost_link *link, const ost_request *request)
{
    ost_error cause;
    return (read_control_block(link, &cause) || read_report(link->comm, &cause)) &&
           ost_failure_check_remote_any(link->comm, link, request);
}

bool ost_failure_check_remote_any(ost_comm *comm, const ost_link *link, const ost_request *request)
{
    ost_error cause;
    const ost_link *where = link;
    if (!read_any(comm, &where, &cause))
        return false;
    /* The call to name is the one on the link that failed, not one that waited beside it. */
    const ost_request *there = where ? where->lanes[!where->lanes[0].head].head : NULL;
    ost_failure_declare(comm, there && where != link ? there : request, &cause);
    return true;
}

void ost_failure_guard_replays(ost_link *link, int64_t now)
{
    ost_error cause;
    if (ost_failure_check_remote_any(link->comm, link, NULL) ||
        (ost_liveness_check_graphs(link, now, &cause) == OST_OK &&
         link->backend->check_async_error(link->transport, &cause) != OST_STEP_FAILED))
        return;
    ost_error_prepend(&cause, "its CUDA graphs cannot be replayed: ");
    ost_failure_declare(link->comm, NULL, &cause);
}
