#include "python/collectives/bypass.h"

#include "base/clock.h"
#include "base/hash.h"
#include "comm/drive.h"
#include "comm/failure.h"
#include "comm/launch.h"
#include "comm/route.h"
#include "python/collectives/control_link.h"
#include "python/errors.h"
#include "python/gil.h"

/* Device work that outlasts this may be waiting for something that follows the call. */
static const int64_t LONGEST_DRAIN = 10 * OST_SECOND;
/* A control link that takes longer to connect is done without. */
static const int64_t LONGEST_CONNECTION = 120 * OST_SECOND;
static const int64_t INSPECTION_INTERVAL = 10 * OST_MILLISECOND;

/* A signal handler may make a call within a call. */
static _Thread_local bool is_bypassing;

typedef struct {
    ost_request *request; /* the program's */
    ost_control control;
    ost_waiter *waiter;
    ost_bypass
        state; /* of the request when it was last driven; OST_BYPASS_NONE once it has ended */
    int64_t inspect_at, give_up_at;
} carrier;

bool ost_py_may_bypass(const ost_py_work *work)
{
    ost_comm *comm = work->request.comm;
    const ost_job *job = comm->job;
    return comm->locality != OST_NODE_LOCAL && job->oob &&
           ost_py_begins_on_store(job->bootstrap.inter_node_backend) && !comm->has_left_store &&
           work->request.op.kind != OST_CONNECT && !job->settings.check_before_launch &&
           !job->refuses_bypass && ost_job_is_training_thread(job) && !is_bypassing &&
           (comm->borrows_device || ost_comm_has_device_link(comm));
}

static ost_status fail_as_interrupted(ost_error *error)
{
    return ost_fail(error, OST_ERR_INTERRUPTED, "the wait was interrupted");
}

/* For a wait that this rank may give up. The other members must not time out meanwhile. */
static int64_t limit_of(const carrier *self, int64_t longest)
{
    const int64_t share = self->request->timeout / 4;
    return share < longest ? share : longest;
}

typedef struct {
    ost_job *job;
    uint64_t last; /* the ordinal of the last request to wait for */
    int64_t give_up_at;
    bool is_pending;
} draining;

static void find_device_work(ost_comm *comm, void *context)
{
    draining *state = context;
    for (ost_link *link = comm->links; link; link = link->next)
        for (size_t i = 0; link->backend->on_device && i < OST_LENGTH(link->lanes); i++) {
            ost_lane *lane = &link->lanes[i];
            while (ost_lane_drive(lane, 0))
                continue;
            state->is_pending |=
                lane->head && (!lane->head->number || lane->head->ordinal <= state->last);
        }
}

static bool has_drained(void *context)
{
    draining *state = context;
    state->is_pending = false;
    state->is_pending |= !ost_comms_visit(state->job, find_device_work, state);
    return !state->is_pending || ost_now() > state->give_up_at;
}

/* A device may run two communicators' kernels in either order, or only one at a time. So the
 * control link is used only once the rank's earlier device work has finished. */
static ost_status get_ready(carrier *self, ost_error *error)
{
    ost_job *job = self->request->comm->job;
    draining state = {.job = job,
                      .last = job->record->posted,
                      .give_up_at = ost_now() + limit_of(self, LONGEST_DRAIN)};
    if (!ost_waiter_poll(self->waiter, has_drained, &state))
        return fail_as_interrupted(error);
    self->waiter->on_slow_call(self->waiter);
    if (state.is_pending || ost_control_prepare(&self->control, error) != OST_OK)
        job->refuses_bypass = true;
    return OST_OK;
}

static void drive(carrier *self)
{
    ost_request *request = self->request;
    const int64_t now = ost_now();
    const bool inspects = now >= self->inspect_at;
    if (inspects)
        self->inspect_at = now + INSPECTION_INTERVAL;
    ost_comm_lock(request->comm);
    while (ost_request_is_queued(request) && ost_lane_drive(request->lane, inspects ? now : 0))
        continue;
    self->state = ost_request_is_queued(request) ? request->bypass : OST_BYPASS_NONE;
    ost_comm_unlock(request->comm);
}

static bool is_decided(void *context)
{
    carrier *self = context;
    drive(self);
    return self->state != OST_BYPASS_WANTED && self->state != OST_BYPASS_OFFERED;
}

static bool is_sum_over(void *context)
{
    carrier *self = context;
    drive(self);
    return ost_test(&self->control.work->request) || self->state != OST_BYPASS_GRANTED;
}

static bool is_explained(void *context)
{
    carrier *self = context;
    drive(self);
    return self->state != OST_BYPASS_GRANTED || ost_now() > self->give_up_at;
}

/* The control link fails when a member aborts it, and that member's recall or report says more. It
 * takes a few trips through the store. */
static ost_status await_explanation(carrier *self, ost_error *error)
{
    const ost_job *job = self->request->comm->job;
    self->give_up_at = ost_now() + OST_SECOND + 4 * ost_oob_latency(job->oob);
    if (!ost_waiter_poll(self->waiter, is_explained, self))
        return fail_as_interrupted(error);
    return self->state == OST_BYPASS_GRANTED ? error->status : OST_OK;
}

/* The sum has succeeded if this does and the state is still OST_BYPASS_GRANTED. */
static ost_status sum(carrier *self, size_t words, ost_error *error)
{
    /* The program's request is to time out first, as its error names the program's call. */
    const int64_t timeout = self->request->timeout;
    const int64_t longer =
        timeout < OST_FOREVER - LONGEST_CONNECTION ? timeout + LONGEST_CONNECTION : timeout;
    ost_status status = ost_control_launch(&self->control, words, longer, self->waiter, error);
    if (status == OST_OK)
        status = ost_waiter_poll(self->waiter, is_sum_over, self)
                     ? ost_outcome(&self->control.work->request, error)
                     : fail_as_interrupted(error);
    return status == OST_OK || status == OST_ERR_INTERRUPTED ? status
                                                             : await_explanation(self, error);
}

static ost_status compare(carrier *self, uint64_t hash, bool *agrees, ost_error *error)
{
    uint64_t *word = self->control.words;
    *word = hash;
    OST_TRY(sum(self, 1, error));
    *agrees = self->state == OST_BYPASS_GRANTED && *word == hash * (uint64_t)self->request->op.size;
    return OST_OK;
}

/* A member's bytes: where this rank has them or wants them, or none if the member sends none. */
static ost_part part_of(const ost_op *op, int32_t member)
{
    if (!ost_op_sends(op, member))
        return (ost_part){0};
    return ost_op_receives(op, op->position) ? ost_op_recv_part(op, member)
                                             : ost_op_send_part(op, member);
}

/* Copies between the words, which hold the members' bytes from `first` to `end`, and the parts. */
static void copy_window(const ost_op *op, char *words, size_t first, size_t end, bool packs)
{
    size_t offset = 0;
    for (int32_t member = 0; member < op->size && offset < end; member++) {
        const ost_part part = part_of(op, member);
        const size_t from = offset > first ? offset : first;
        const size_t to = offset + part.count < end ? offset + part.count : end;
        if (from < to && packs && member == op->position)
            memcpy(words + (from - first), op->send.data + (from - offset), to - from);
        if (from < to && !packs && ost_op_receives(op, op->position))
            memcpy(part.data + (from - offset), words + (from - first), to - from);
        offset += part.count;
    }
}

static ost_status move_bytes(carrier *self, size_t total, ost_error *error)
{
    const size_t word = sizeof(uint64_t), window = OST_CONTROL_WORDS * word;
    char *words = (char *)self->control.words;
    for (size_t first = 0; first < total; first += window) {
        const size_t end = total - first < window ? total : first + window;
        const size_t count = (end - first + word - 1) / word;
        memset(words, 0, count * word);
        copy_window(&self->request->op, words, first, end, true);
        OST_TRY(sum(self, count, error));
        if (self->state != OST_BYPASS_GRANTED)
            break;
        copy_window(&self->request->op, words, first, end, false);
    }
    return OST_OK;
}

static ost_status carry(carrier *self, bool *is_done, ost_error *error)
{
    const ost_request *request = self->request;
    const ost_op *op = &request->op;
    size_t total = 0;
    for (int32_t member = 0; member < op->size; member++)
        total += part_of(op, member).count;
    const uint64_t call[] = {request->lane->link->store_rendezvous.session_id, request->number,
                             op->method, (uint64_t)op->root, total};
    const uint64_t hash = ost_hash_mix(ost_hash_bytes((const char *)call, sizeof call)) | 1U;
    OST_TRY(compare(self, hash, is_done, error));
    if (!*is_done || total == 0)
        return OST_OK;
    *is_done = false;
    OST_TRY(move_bytes(self, total, error));
    if (self->state != OST_BYPASS_GRANTED)
        return OST_OK;
    OST_TRY(compare(self, ost_hash_mix(hash) | 1U, is_done, error));
    return *is_done ? OST_OK
                    : ost_fail(error, OST_ERR_BACKEND,
                               "a member gave up while the object was on its way");
}

/* The failure of the control link becomes that of the program's group, under that group's name. */
static void fail_group(ost_request *request, const ost_error *cause)
{
    char prefix_end[32];
    snprintf(prefix_end, sizeof prefix_end, ", rank %d: ", request->comm->job->settings.rank);
    const char *found = strstr(cause->message, prefix_end);
    ost_error own = *cause;
    if (found)
        snprintf(own.message, sizeof own.message, "%s", found + strlen(prefix_end));
    ost_failure_declare(request->comm, request, &own);
}

/* For a request that has been granted the bypass, or recalled. It ends it, or passes it on to the
 * store. */
static ost_status use_grant(carrier *self, ost_error *error)
{
    ost_request *request = self->request;
    bool is_done = false;
    const ost_status status =
        self->state == OST_BYPASS_GRANTED && ost_control_is_connected(&self->control)
            ? carry(self, &is_done, error)
            : OST_OK;
    if (status == OST_ERR_INTERRUPTED)
        return status;
    /* The unfinished sum is aborted only once the call has gone through the store. By then every
     * member has finished the sums before it. */
    if (ost_request_is_queued(&self->control.work->request))
        request->comm->job->refuses_bypass = true;
    ost_comm_lock(request->comm);
    if (status != OST_OK)
        fail_group(request, error);
    request->bypass = is_done ? OST_BYPASS_DONE : OST_BYPASS_NONE;
    ost_comm_unlock(request->comm);
    return OST_OK;
}

/* All members have just voted in a blocking call, so none keeps the others waiting. A failure costs
 * only speed, as the call then goes through the store. */
static ost_status connect(carrier *self, ost_error *error)
{
    ost_request *request = self->request, *trial = &self->control.work->request;
    ost_job *job = request->comm->job;
    *self->control.words = 1;
    ost_status status = ost_control_launch(&self->control, 1, limit_of(self, LONGEST_CONNECTION),
                                           self->waiter, error);
    if (status == OST_OK)
        status = ost_wait(&trial, 1, OST_FOREVER, self->waiter, error);
    if (status != OST_OK || *self->control.words != (uint64_t)trial->op.size)
        job->refuses_bypass = true;
    ost_comm_lock(request->comm);
    request->bypass = job->refuses_bypass ? OST_BYPASS_NONE : OST_BYPASS_WANTED;
    request->stalled_since = 0;
    ost_comm_unlock(request->comm);
    return status == OST_ERR_INTERRUPTED ? status : OST_OK;
}

static ost_status finish(carrier *self, ost_error *error)
{
    ost_request *request = self->request;
    self->inspect_at = ost_now() + INSPECTION_INTERVAL;
    do {
        if (self->state == OST_BYPASS_AGREED)
            OST_TRY(connect(self, error));
        if (!ost_waiter_poll(self->waiter, is_decided, self))
            return fail_as_interrupted(error);
    } while (self->state == OST_BYPASS_AGREED);
    if (self->state == OST_BYPASS_GRANTED || self->state == OST_BYPASS_RECALLED)
        OST_TRY(use_grant(self, error));
    return ost_wait(&request, 1, OST_FOREVER, self->waiter, error);
}

static bool is_located(void *context)
{
    const carrier *self = context;
    return ost_route_locality(self->request->comm, &self->request->op) != OST_LOCALITY_UNKNOWN ||
           ost_now() > self->give_up_at;
}

static ost_status run(carrier *self, ost_error *error)
{
    ost_request *request = self->request;
    OST_TRY(ost_admit(request, error));
    self->give_up_at = ost_now() + limit_of(self, LONGEST_DRAIN);
    if (!ost_waiter_poll(self->waiter, is_located, self))
        return fail_as_interrupted(error);
    if (request->comm->locality != OST_INTER_NODE)
        return ost_run(request, self->waiter, error);
    OST_TRY(get_ready(self, error));
    request->bypass = request->comm->job->refuses_bypass ? OST_BYPASS_NONE : OST_BYPASS_WANTED;
    OST_TRY(ost_post(request, error));
    const ost_status status = finish(self, error);
    if (status == OST_ERR_INTERRUPTED)
        ost_cancel(request, "was interrupted");
    return status;
}

int ost_py_run_bypassing(ost_py_work *work)
{
    carrier self = {.request = &work->request};
    if (ost_control_begin(&self.control, work->group) < 0)
        return -1;
    ost_py_waiter waiter = ost_py_waiter_begin();
    self.waiter = &waiter.base;
    ost_error error;
    is_bypassing = true;
    const ost_status status = run(&self, &error);
    is_bypassing = false;
    ost_py_waiter_end(&waiter);
    /* The store backend would have answered. */
    work->request.comm->has_left_store |=
        status == OST_OK && work->request.bypass == OST_BYPASS_WANTED;
    ost_control_end(&self.control);
    return ost_py_check(status, &error);
}
