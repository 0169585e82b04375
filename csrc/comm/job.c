#include "comm/job.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/hash.h"
#include "comm/comm.h"
#include "comm/recorder.h"
#include "comm/verify.h"
#include "diagnose/root_cause.h"

/* How long shutdown waits for the next pending operation to finish. */
static const int64_t GRACE = 2 * OST_SECOND;

unsigned ost_forks;

static void count_fork(void)
{
    ost_forks++;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, count_fork);
}

static bool outnumbers_cores(int32_t ranks)
{
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 && ranks > CPU_COUNT(&allowed);
}

/* For a job in which no other rank could read it. */
static ost_status make_lone_record(ost_job *job, ost_error *error)
{
    OST_TRY(ost_segment_create(&job->lone_record, sizeof *job->record, NULL, error));
    job->record = job->lone_record.base;
    ost_record_open(job->record, ost_hash_mix((uint64_t)ost_now()), job->settings.rank,
                    job->settings.size);
    return OST_OK;
}

ost_status ost_job_start(ost_job **started, const ost_job_settings *settings, ost_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    ost_job *job = calloc(1, sizeof *job);
    if (!job)
        return ost_fail_memory(error);
    job->settings = *settings;
    if (settings->unique_id) {
        job->settings.unique_id =
            memcpy(job->unique_id, settings->unique_id, sizeof job->unique_id);
        if (make_lone_record(job, error) != OST_OK) {
            free(job);
            return OST_ERR_BACKEND;
        }
    }
    job->bell = &job->lone_bell;
    job->crowded = outnumbers_cores(settings->size);
    const ost_ranks world = ost_ranks_range(0, settings->size);
    job->world_hash = ost_ranks_hash(&world);
    job->forks_before = ost_forks;
    job->references = 1;
    pthread_mutex_init(&job->lock, NULL);
    for (size_t i = 0; i < OST_LENGTH(job->lines); i++)
        pthread_mutex_init(&job->lines[i].lock, NULL);
    ost_progress_init(&job->progress, job->bell);
    *started = job;
    return OST_OK;
}

static ost_status open_oob(ost_job *job, const ost_bootstrap_params *peering, ost_error *error)
{
    const ost_oob_settings settings = {.rank = job->settings.rank,
                                       .size = job->settings.size,
                                       .address = peering->address,
                                       .host = peering->host,
                                       .all_started = peering->hosts != NULL,
                                       .peers = job->peers};
    OST_TRY(ost_oob_open(&job->oob, &settings, error));
    if (!peering->hosts)
        return OST_OK;
    if (!(job->hosts = calloc((size_t)settings.size, sizeof *job->hosts)))
        return ost_fail_memory(error);
    memcpy(job->hosts, peering->hosts, (size_t)settings.size * sizeof *job->hosts);
    int32_t node_local = 0;
    for (int32_t rank = 0; rank < settings.size; rank++)
        node_local += job->hosts[rank] == peering->host;
    job->crowded = outnumbers_cores(node_local);
    return OST_OK;
}

ost_status ost_job_join(ost_job *job, const ost_bootstrap_params *peering, ost_error *error)
{
    job->peering = *peering;
    job->peering.socket_prefix = job->peering.limitation = NULL;
    job->peering.hosts = NULL;
    snprintf(job->limitation, sizeof job->limitation, "%s", peering->limitation);
    if (peering->socket_prefix) {
        const ost_peers_settings settings = {.prefix = peering->socket_prefix,
                                             .generation = peering->generation,
                                             .rank = job->settings.rank,
                                             .size = job->settings.size,
                                             .host = peering->host,
                                             .among_hosts = peering->address != 0};
        OST_TRY(ost_peers_open(&job->peers, &settings, error));
        job->progress.bell = job->bell = ost_peers_bell(job->peers, settings.rank);
        job->record = ost_peers_record(job->peers, settings.rank);
    } else {
        OST_TRY(make_lone_record(job, error));
    }
    if (job->peers && peering->address)
        OST_TRY(open_oob(job, peering, error));
    job->joined = true;
    return OST_OK;
}

typedef struct {
    ost_job *const *jobs;
    size_t count;
    size_t pending;
    int64_t deadline;
} winding_down;

static bool has_wound_down(void *tag)
{
    winding_down *state = tag;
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
static void leave_last_words(const ost_job *job)
{
    ost_root_cause lead;
    ost_root_cause_of_self(
        &(ost_chain_query){.peers = job->peers, .own = job->settings.rank, .are_gone = true},
        &lead);
    ost_oob_announce_root_cause(job->oob, &lead);
}

void ost_jobs_stop(ost_job *const *jobs, size_t count, ost_waiter *waiter)
{
    for (size_t i = 0; i < count; i++)
        jobs[i]->stopped = !ost_job_is_inherited(jobs[i]);
    ost_waiter_poll(waiter, has_wound_down,
                    &(winding_down){.jobs = jobs, .count = count, .pending = SIZE_MAX});
    for (size_t i = 0; i < count; i++) {
        ost_job *job = jobs[i];
        if (!job->stopped)
            continue;
        waiter->on_slow_call(waiter);
        if (job->oob && job->record->failure_stands)
            leave_last_words(job);
        ost_comms_close(job);
        ost_recorder_stop(job);
        ost_progress_stop(&job->progress);
        if (job->oob)
            ost_oob_close(job->oob);
        if (job->peers)
            ost_peers_close(job->peers);
    }
    /* Only now: a teardown may wait for a peer that ends its jobs in another order. */
    for (size_t i = 0; i < count; i++)
        if (jobs[i]->stopped)
            jobs[i]->settings.device_backend->settle(waiter);
}

void ost_job_retain(ost_job *job)
{
    job->references++;
}

void ost_job_release(ost_job *job)
{
    if (ost_job_is_inherited(job) || --job->references > 0)
        return;
    if (job->oob)
        ost_oob_free(job->oob);
    if (job->peers)
        ost_peers_free(job->peers);
    ost_segment_detach(&job->lone_record);
    ost_verify_forget(job);
    free(job->hosts);
    free(job);
}

ost_status ost_job_fail_as_over(const ost_job *job, ost_error *error)
{
    if (ost_job_is_inherited(job))
        return ost_fail(error, OST_ERR_BACKEND,
                        "this process was forked from rank %d and cannot communicate in its name",
                        job->settings.rank);
    if (job->settings.unique_id)
        return ost_fail(error, OST_ERR_BACKEND,
                        "this group has been closed or shut down; join again with a new id");
    return ost_fail(error, OST_ERR_BACKEND,
                    "this group's job has been shut down; make the group again");
}
