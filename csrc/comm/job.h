/* A job: this process's rank, its peers, its communicators and its threads. */
#ifndef OST_COMM_JOB_H
#define OST_COMM_JOB_H

#include <pthread.h>

#include "comm/backend.h"
#include "comm/progress.h"

typedef struct {
    int32_t rank, size, local_rank;
    int64_t timeout;
    bool check; /* compare the members' calls on every backend; off under check=False */
    bool check_before_launch; /* check=True: also compare a device's calls before they are launched
                               */
    /* If not NULL, the ranks have nothing in common but these OST_UNIQUE_ID_BYTES, which are good
     * for one transport of the device backend among all of them. There is then no host backend. */
    const void *unique_id;
    const ost_backend *cpu_backend, *device_backend;
    /* Prints a failure that no caller is waiting for. Called from any thread, with a lock held. */
    void (*print_failure)(const ost_error *failure);
    ost_stack_taker take_stack; /* may be NULL */
} ost_job_settings;

/* How a rank reaches the others. */
typedef struct {
    /* How the job's sockets are named, or NULL if this process has no peers to talk to. */
    const char *socket_prefix;
    int32_t generation; /* how many jobs with that prefix this process has run before */
    uint64_t host;
    /* The message for what this job cannot do: any call with a peer if `socket_prefix` is NULL, and
     * else a call with CPU tensors on the inter-node backend. */
    const char *unsupported_message;

    /* The rest is for a job that may span hosts. */
    uint64_t address;  /* of this rank's mailbox; 0 if there is none */
    const void *hosts; /* a uint64_t for each rank, or NULL if they are not known yet */
    const ost_backend *inter_node_backend; /* for CPU memory, among ranks on several hosts */
    bool never_shm;                        /* use it among node-local ranks too */
} ost_bootstrap_params;

/* Requests that are ordered across groups; see ordering.h. */
typedef struct {
    pthread_mutex_t lock; /* no other is taken while it is held */
    ost_request *first, *last;
} ost_order_queue;

enum { OST_COMM_BUCKETS = 512 };

typedef struct ost_closed_lane ost_closed_lane;

typedef struct ost_job {
    ost_job_settings settings;
    char unique_id[OST_UNIQUE_ID_BYTES];

    /* Set by ost_job_join. */
    bool joined;
    ost_bootstrap_params bootstrap; /* without what it points to */
    char unsupported_message[512];
    uint64_t *hosts;
    ost_peers *peers; /* NULL if there are none */
    ost_oob *oob;     /* NULL if all ranks are on this host */

    ost_record *record; /* NULL until it has joined, unless it has a unique id */
    ost_segment private_record;
    ost_stack_server stack_server;
    ost_bell *bell;
    ost_crowding *crowding;
    uint64_t world_hash;
    unsigned forks_before;
    _Atomic bool stopped;
    _Atomic size_t references;
    /* The thread that first connected a device link with a peer, or 0; and that link's device. */
    _Atomic long training_thread;
    _Atomic int32_t training_device;
    _Atomic bool refuses_bypass; /* barriers and objects keep to the store for good */
    ost_progress progress;
    ost_order_queue order_queues[2]; /* for CPU tensors; for devices */

    pthread_mutex_t lock; /* guards these two; never take a communicator's lock while holding it */
    ost_comm *comms[OST_COMM_BUCKETS];
    ost_closed_lane *closed_lanes; /* see lane_summary.h */
    ost_bell private_bell;
} ost_job;

void ost_job_retain(ost_job *job);
void ost_job_release(ost_job *job);

/* Makes the caller the training thread, unless the job has one. */
void ost_job_note_training_thread(ost_job *job, int32_t device);
bool ost_job_is_training_thread(const ost_job *job);

/* How many forks lie behind this process, counted from the first call of ost_count_forks. */
extern unsigned ost_forks;
unsigned ost_count_forks(void);

/* True in a child forked since the job started. Its locks and threads are then unusable. */
static inline bool ost_job_is_inherited(const ost_job *job)
{
    return job->forks_before != ost_forks;
}

/* The OST_ERR_BACKEND for a job that is stopped or inherited. */
ost_status ost_job_fail_stopped(const ost_job *job, ost_error *error);

static inline OST_CHECKED ost_status ost_job_check(const ost_job *job, ost_error *error)
{
    return job->stopped || ost_job_is_inherited(job) ? ost_job_fail_stopped(job, error) : OST_OK;
}

#endif
