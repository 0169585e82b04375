#include "comm/comm.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "comm/link.h"

uint64_t ost_comm_id(const ost_job *job, const ost_ranks *members, const char *channel,
                     size_t channel_length)
{
    const uint64_t hash = ost_ranks_hash(members);
    if (channel_length == 0 && hash == job->world_hash)
        return 0;
    const uint64_t id = ost_hash_add(hash, ost_hash_bytes(channel, channel_length)) >> 1U;
    return id ? id : 1;
}

static ost_comm **bucket_of(ost_job *job, uint64_t id)
{
    return &job->comms[id % OST_COMM_BUCKETS];
}

/* Needs the job's lock. */
static void unlist(ost_comm *comm)
{
    ost_comm **place = bucket_of(comm->job, comm->id);
    while (*place && *place != comm)
        place = &(*place)->next_in_bucket;
    if (*place)
        *place = comm->next_in_bucket;
}

void ost_comm_unregister(ost_comm *comm)
{
    pthread_mutex_lock(&comm->job->lock);
    unlist(comm);
    pthread_mutex_unlock(&comm->job->lock);
}

/* Needs the job's lock. */
static ost_status find_or_make(ost_job *job, uint64_t id, const ost_ranks *members,
                               ost_comm **found, ost_error *error)
{
    ost_comm **bucket = bucket_of(job, id);
    for (*found = *bucket; *found; *found = (*found)->next_in_bucket) {
        if ((*found)->id == id) {
            ost_comm_retain(*found);
            return OST_OK;
        }
    }
    ost_comm *comm = calloc(1, sizeof *comm);
    if (!comm || ost_ranks_copy(&comm->members, members, error) != OST_OK) {
        free(comm);
        return ost_fail_memory(error);
    }
    ost_job_retain(job);
    comm->job = job;
    comm->id = id;
    comm->position = ost_ranks_find(members, job->settings.rank);
    if (comm->position >= 0 && members->size > 1 && !ost_job_is_inherited(job))
        comm->peers = job->peers;
    comm->epoch = 1 + (comm->peers ? ost_peers_last_epoch(comm->peers, id) : 0);
    comm->references = 1;
    comm->sender = -1;
    comm->device = OST_ANY_DEVICE;
    pthread_mutex_init(&comm->lock, NULL);
    comm->next_in_bucket = *bucket;
    *found = *bucket = comm;
    return OST_OK;
}

ost_status ost_comm_find_or_make(ost_job *job, uint64_t id, const ost_ranks *members,
                                 ost_comm **found, ost_error *error)
{
    /* A forked child gets a communicator that only answers questions, and takes no lock. */
    if (ost_job_is_inherited(job))
        return find_or_make(job, id, members, found, error);
    pthread_mutex_lock(&job->lock);
    const ost_status status = find_or_make(job, id, members, found, error);
    pthread_mutex_unlock(&job->lock);
    return status;
}

void ost_comm_retain(ost_comm *comm)
{
    comm->references++;
}

static void destroy(ost_comm *comm)
{
    for (ost_link *link = comm->links, *next; link; link = next) {
        next = link->next;
        free(link);
    }
    free(comm->cpu_routes.pairs);
    free(comm->device_routes.pairs);
    free(comm->totals.waited_for);
    ost_ranks_free(&comm->members);
    ost_job_release(comm->job);
    free(comm);
}

void ost_comm_release(ost_comm *comm)
{
    ost_job *job = comm->job;
    if (ost_job_is_inherited(job))
        return;
    for (size_t seen = comm->references; seen > 1;)
        if (atomic_compare_exchange_weak(&comm->references, &seen, seen - 1))
            return;
    /* The last reference goes under the lock, so that no look-up can revive it. */
    pthread_mutex_lock(&job->lock);
    const bool last = --comm->references == 0;
    if (last)
        unlist(comm);
    pthread_mutex_unlock(&job->lock);
    if (last)
        destroy(comm);
}

bool ost_comm_configure(ost_comm *comm, const char options[OST_OPTIONS_BYTES])
{
    if (ost_job_is_inherited(comm->job))
        return true;
    ost_comm_lock(comm);
    if (!comm->has_options && comm->device == OST_ANY_DEVICE) {
        memcpy(comm->options, options, sizeof comm->options);
        comm->has_options = true;
    }
    const bool same = comm->has_options && memcmp(comm->options, options, OST_OPTIONS_BYTES) == 0;
    ost_comm_unlock(comm);
    return same;
}

/* Needs the job's lock. Returns how many there are, and retains them into `list` unless NULL. */
static size_t list_comms(const ost_job *job, ost_comm **list)
{
    size_t count = 0;
    for (size_t i = 0; i < OST_COMM_BUCKETS; i++)
        for (ost_comm *comm = job->comms[i]; comm; comm = comm->next_in_bucket, count++)
            if (list)
                ost_comm_retain(list[count] = comm);
    return count;
}

bool ost_comms_visit(ost_job *job, void (*visit)(ost_comm *comm, void *context), void *context)
{
    pthread_mutex_lock(&job->lock);
    ost_comm **list = calloc(list_comms(job, NULL) + 1, sizeof(ost_comm *));
    if (list)
        list_comms(job, list);
    pthread_mutex_unlock(&job->lock);
    for (ost_comm **each = list; each && *each; each++) {
        ost_comm_lock(*each);
        visit(*each, context);
        ost_comm_unlock(*each);
        ost_comm_release(*each);
    }
    const bool has_memory = list != NULL;
    free(list);
    return has_memory;
}

size_t ost_comms_count_pending(ost_job *job)
{
    size_t pending = 0;
    pthread_mutex_lock(&job->lock);
    for (size_t i = 0; i < OST_COMM_BUCKETS; i++)
        for (const ost_comm *comm = job->comms[i]; comm; comm = comm->next_in_bucket)
            pending += comm->pending;
    pthread_mutex_unlock(&job->lock);
    return pending;
}

ost_comm *ost_comms_retain_first(ost_job *job, size_t bucket)
{
    pthread_mutex_lock(&job->lock);
    ost_comm *comm = job->comms[bucket];
    if (comm)
        ost_comm_retain(comm);
    pthread_mutex_unlock(&job->lock);
    return comm;
}
