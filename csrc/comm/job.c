#include "comm/job.h"

#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "comm/lane_summary.h"

unsigned ost_forks;

static void count_fork(void)
{
    ost_forks++;
}

static void register_fork_handler(void)
{
    pthread_atfork(NULL, NULL, count_fork);
}

unsigned ost_count_forks(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handler);
    return ost_forks;
}

/* Not a pthread_t, which the next thread to start often gets again. */
static long this_thread(void)
{
    return syscall(SYS_gettid);
}

void ost_job_note_training_thread(ost_job *job, int32_t device)
{
    long none = 0;
    if (atomic_compare_exchange_strong(&job->training_thread, &none, this_thread()))
        job->training_device = device;
}

bool ost_job_is_training_thread(const ost_job *job)
{
    return job->training_thread == this_thread();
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
    ost_segment_detach(&job->private_record);
    for (ost_closed_lane *lane; (lane = job->closed_lanes); free(lane))
        job->closed_lanes = lane->next;
    free(job->hosts);
    free(job);
}

ost_status ost_job_fail_stopped(const ost_job *job, ost_error *error)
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
