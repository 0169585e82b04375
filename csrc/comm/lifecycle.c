#include "comm/lifecycle.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/hash.h"
#include "comm/device_comparison.h"
#include "comm/drive.h"
#include "comm/failure.h"
#include "comm/queue.h"
#include "comm/recorder.h"
#include "diagnose/root_cause.h"

/* How long shutdown waits for the next pending operation to finish. */
static const int64_t GRACE = 2 * OST_SECOND;

/* A failure counts even if only another member has seen it so far. Otherwise that member's next
 * handle would start a new epoch while this rank's handle joined the old one. */
static bool is_working(ost_comm *comm)
{
    if (comm->peers)
        ost_peers_last_epoch(comm->peers, comm->id);
    ost_comm_lock(comm);
    ost_failure_check_remote_any(comm, NULL, NULL);
    const bool working = !comm->failed && !comm->closed;
    ost_comm_unlock(comm);
    return working;
}

ost_status ost_comm_acquire(ost_job *job, uint64_t id, const ost_ranks *members,
                            ost_comm **acquired, ost_error *error)
{
    for (;;) {
        const ost_status status = ost_comm_find_or_make(job, id, members, acquired, error);
        if (status != OST_OK || ost_job_is_inherited(job) || is_working(*acquired))
            return status;
        ost_comm_unregister(*acquired);
        ost_comm_release(*acquired);
    }
}

static void end(ost_comm *comm, const char *how)
{
    ost_comm_lock(comm);
    ost_error cause;
    /* No later comparison would cover the last calls. */
    if (ost_comparison_inspect_all(comm, &cause) != OST_OK)
        ost_failure_declare(comm, NULL, &cause);
    const ost_request *pending = ost_links_find_request(comm);
    if (pending) {
        ost_error_set(&cause, OST_ERR_BACKEND, "rank %d %s with an operation unfinished",
                      comm->job->settings.rank, how);
        ost_failure_declare(comm, pending, &cause);
    }
    /* So that a failure among members that have yet to close is not taken for one of the next
     * epoch. */
    if (comm->peers && comm->connected)
        ost_peers_end_epoch(comm->peers, comm->id, comm->epoch, &comm->members, NULL);
    ost_links_close(comm, NULL);
    comm->closed = true;
    ost_comm_unlock(comm);
    ost_comm_unregister(comm);
}

/* It drives the lanes itself: in a signal handler, the thread that should do so is this one. */
static bool has_drained(void *context)
{
    ost_comm *comm = context;
    ost_comm_lock(comm);
    ost_links_drive(comm);
    const bool drained = comm->pending == 0;
    ost_comm_unlock(comm);
    return drained;
}

bool ost_comm_close(ost_comm *comm, ost_waiter *waiter)
{
    if (ost_job_is_inherited(comm->job))
        return true;
    if (!ost_waiter_poll(waiter, has_drained, comm))
        return false;
    end(comm, "closed the group");
    return comm->device == OST_ANY_DEVICE ||
           comm->job->settings.device_backend->await_teardown(waiter);
}

void ost_comms_fail(ost_job *job, const ost_error *cause)
{
    for (size_t i = 0; i < OST_COMM_BUCKETS; i++) {
        for (ost_comm *comm; (comm = ost_comms_retain_first(job, i));) {
            ost_comm_lock(comm);
            if (!comm->closed && comm->position >= 0)
                ost_failure_declare(comm, ost_links_find_request(comm), cause);
            ost_comm_unlock(comm);
            ost_comm_unregister(comm);
            ost_comm_release(comm);
        }
    }
}

void ost_comms_close(ost_job *job)
{
    for (size_t i = 0; i < OST_COMM_BUCKETS; i++) {
        for (ost_comm *comm; (comm = ost_comms_retain_first(job, i));) {
            end(comm, "shut down");
            ost_comm_release(comm);
        }
    }
}

/* For a job in which no other rank could read it. */
static ost_status make_private_record(ost_job *job, ost_error *error)
{
    OST_TRY(ost_segment_create(&job->private_record, sizeof *job->record, NULL, error));
    job->record = job->private_record.base;
    ost_record_open(job->record, ost_hash_mix((uint64_t)ost_now()), job->settings.rank,
                    job->settings.size);
    return OST_OK;
}

ost_status ost_job_start(ost_job **started, const ost_job_settings *settings, ost_error *error)
{
    ost_job *job = calloc(1, sizeof *job);
    if (!job)
        return ost_fail_memory(error);
    job->settings = *settings;
    if (settings->unique_id) {
        job->settings.unique_id =
            memcpy(job->unique_id, settings->unique_id, sizeof job->unique_id);
        if (make_private_record(job, error) != OST_OK) {
            free(job);
            return OST_ERR_BACKEND;
        }
    }
    job->bell = &job->private_bell;
    static ost_crowding without_peers;
    job->crowding = &without_peers;
    const ost_ranks world = ost_ranks_range(0, settings->size);
    job->world_hash = ost_ranks_hash(&world);
    job->forks_before = ost_count_forks();
    job->references = 1;
    pthread_mutex_init(&job->lock, NULL);
    for (size_t i = 0; i < OST_LENGTH(job->order_queues); i++)
        pthread_mutex_init(&job->order_queues[i].lock, NULL);
    ost_progress_init(&job->progress, job->bell);
    *started = job;
    return OST_OK;
}

static void find_root_cause(ost_oob *oob, const ost_oob_settings *own, bool queries_remote,
                            ost_root_cause *found)
{
    const int64_t since = ost_now() - OST_SECOND;
    while (ost_root_cause_ask_for_stacks(own->peers, &own->rank, 1, since))
        ost_sleep(OST_MILLISECOND);
    ost_root_cause_of_self(
        &(ost_chain_query){
            .peers = own->peers, .oob = oob, .own = own->rank, .queries_remote = queries_remote},
        found);
}

static ost_status open_oob(ost_job *job, const ost_bootstrap_params *params, ost_error *error)
{
    const ost_oob_settings settings = {.rank = job->settings.rank,
                                       .size = job->settings.size,
                                       .address = params->address,
                                       .host = params->host,
                                       .all_started = params->hosts != NULL,
                                       .peers = job->peers,
                                       .find_root_cause = find_root_cause};
    OST_TRY(ost_oob_open(&job->oob, &settings, error));
    if (!params->hosts)
        return OST_OK;
    if (!(job->hosts = calloc((size_t)settings.size, sizeof *job->hosts)))
        return ost_fail_memory(error);
    memcpy(job->hosts, params->hosts, (size_t)settings.size * sizeof *job->hosts);
    return OST_OK;
}

ost_status ost_job_join(ost_job *job, const ost_bootstrap_params *params, ost_error *error)
{
    job->bootstrap = *params;
    job->bootstrap.socket_prefix = job->bootstrap.unsupported_message = NULL;
    job->bootstrap.hosts = NULL;
    snprintf(job->unsupported_message, sizeof job->unsupported_message, "%s",
             params->unsupported_message);
    if (params->socket_prefix) {
        const ost_peers_settings settings = {.prefix = params->socket_prefix,
                                             .generation = params->generation,
                                             .rank = job->settings.rank,
                                             .size = job->settings.size,
                                             .host = params->host,
                                             .among_hosts = params->address != 0};
        OST_TRY(ost_peers_open(&job->peers, &settings, error));
        job->progress.bell = job->bell = ost_peers_bell(job->peers, settings.rank);
        job->crowding = ost_peers_crowding(job->peers);
        job->record = ost_peers_record(job->peers, settings.rank);
    } else {
        OST_TRY(make_private_record(job, error));
    }
    if (job->peers && params->address)
        OST_TRY(open_oob(job, params, error));
    if (job->peers && job->settings.take_stack)
        OST_TRY(ost_stack_server_start(&job->stack_server, &job->record->stack,
                                       job->settings.take_stack, error));
    job->joined = true;
    return OST_OK;
}

typedef struct {
    ost_job *const *jobs;
    size_t count;
    size_t pending;
    int64_t deadline;
} shutdown_wait;

static bool has_drained_all(void *context)
{
    shutdown_wait *state = context;
    size_t pending = 0;
    for (size_t i = 0; i < state->count; i++)
        if (!ost_job_is_inherited(state->jobs[i]))
            pending += ost_comms_count_pending(state->jobs[i]);
    if (pending < state->pending)
        state->deadline = ost_now() + GRACE;
    state->pending = pending;
    return pending == 0 || ost_now() > state->deadline;
}

/* So that ranks on other hosts blame whoever made this one fail, rather than this one. */
static void announce_root_cause(const ost_job *job)
{
    ost_root_cause root_cause;
    ost_root_cause_of_self(
        &(ost_chain_query){.peers = job->peers, .own = job->settings.rank, .are_gone = true},
        &root_cause);
    ost_oob_announce_root_cause(job->oob, &root_cause);
}

void ost_jobs_stop(ost_job *const *jobs, size_t count, ost_waiter *waiter)
{
    for (size_t i = 0; i < count; i++)
        jobs[i]->stopped = !ost_job_is_inherited(jobs[i]);
    ost_waiter_poll(waiter, has_drained_all,
                    &(shutdown_wait){.jobs = jobs, .count = count, .pending = SIZE_MAX});
    for (size_t i = 0; i < count; i++) {
        ost_job *job = jobs[i];
        if (!job->stopped)
            continue;
        waiter->on_slow_call(waiter);
        if (job->oob && job->record->unrecovered_failure)
            announce_root_cause(job);
        ost_comms_close(job);
        ost_recorder_stop(job);
        ost_stack_server_stop(&job->stack_server);
        ost_progress_stop(&job->progress);
        const ost_backend *inter_node = job->bootstrap.inter_node_backend;
        if (inter_node && inter_node->await_teardown)
            inter_node->await_teardown(waiter);
        if (job->oob)
            ost_oob_close(job->oob);
        if (job->peers)
            ost_peers_close(job->peers);
    }
    /* Only now: a teardown may wait for a peer that ends its jobs in another order. */
    for (size_t i = 0; i < count; i++)
        if (jobs[i]->stopped)
            jobs[i]->settings.device_backend->await_teardown(waiter);
}
