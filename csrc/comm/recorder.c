#include "comm/recorder.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/thread.h"
#include "record/record_file.h"

/* A rank also writes the records of this many peers that died or were blamed, and so may never
 * write their own. */
enum { MOST_OTHERS = 8 };

static const int SIGNALS[] = {SIGUSR2, SIGTERM};

static const ost_job *_Atomic recorded;
static _Atomic pid_t owner;
static char *folder;
static pthread_t thread;
static sem_t wakeup;
static pthread_mutex_t writing;
static _Atomic bool has_failed, is_signalled, is_terminated;

static bool is_blamed(const ost_recorded_failure *failure, int32_t rank)
{
    for (int32_t i = 0; i < failure->error.culprit_count; i++)
        if (failure->error.culprits[i] == rank)
            return true;
    return false;
}

static void write_one(const ost_record *record, const char *occasion)
{
    static bool has_complained;
    char path[PATH_MAX];
    if (ost_record_write(record, folder, occasion, path) || has_complained)
        return;
    fprintf(stderr, "orthostrat: cannot write the flight record %s: %s\n", path, strerror(errno));
    has_complained = true;
}

/* Needs `writing`. */
static void write_all(const ost_job *job, const char *occasion)
{
    write_one(job->record, occasion);
    ost_recorded_failure failure;
    /* A lost rank that still looks alive from here has been recorded by whoever saw it go. */
    if (!job->record->unrecovered_failure || !ost_seqlock_read(&job->record->failure, &failure) ||
        failure.error.status == OST_ERR_PEER_LOST)
        failure.error.culprit_count = 0;
    for (int32_t rank = 0, others = 0; job->peers && rank < job->settings.size; rank++) {
        const ost_record *theirs = ost_peers_record(job->peers, rank);
        if (!theirs || rank == job->settings.rank)
            continue;
        const ost_peer_state state = ost_peers_state(job->peers, rank);
        if ((state == OST_PEER_DIED || (state == OST_PEER_ALIVE && is_blamed(&failure, rank))) &&
            others++ < MOST_OTHERS)
            write_one(theirs, theirs->is_terminated    ? "SIGTERM"
                              : state == OST_PEER_DIED ? "death"
                                                       : "blame");
    }
}

static void act_by_default(int number)
{
    signal(number, SIG_DFL);
    kill(getpid(), number);
}

void ost_recorder_flush(void)
{
    if (owner != getpid())
        return;
    pthread_mutex_lock(&writing);
    if (recorded && atomic_exchange(&is_terminated, false)) {
        write_all(recorded, "SIGTERM");
        act_by_default(SIGTERM);
        /* The first process of a container outlives that. */
        if (getpid() == 1)
            recorded->record->is_terminated = false;
    } else if (atomic_exchange(&has_failed, false) && recorded)
        write_all(recorded, "error");
    pthread_mutex_unlock(&writing);
}

/* Formatting is not safe in a handler, and the thread that it interrupted may never run Python. */
static void handle(int number)
{
    const int saved = errno;
    if (owner == getpid()) {
        const ost_job *job = recorded;
        if (job && number == SIGTERM)
            job->record->is_terminated = true;
        *(number == SIGTERM ? &is_terminated : &is_signalled) = true;
        sem_post(&wakeup);
    } else {
        act_by_default(number);
    }
    errno = saved;
}

static void *serve(void *argument)
{
    const ost_job *job = argument;
    while (recorded) {
        sem_wait(&wakeup);
        if (is_signalled || is_terminated)
            ost_stack_await(&job->record->stack);
        ost_recorder_flush();
        if (!atomic_exchange(&is_signalled, false))
            continue;
        pthread_mutex_lock(&writing);
        write_all(job, "SIGUSR2");
        pthread_mutex_unlock(&writing);
    }
    return NULL;
}

static void replace_handlers(void (*from)(int), void (*to)(int))
{
    for (size_t i = 0; i < OST_LENGTH(SIGNALS); i++) {
        struct sigaction found;
        if (sigaction(SIGNALS[i], NULL, &found) == 0 && found.sa_handler == from)
            sigaction(SIGNALS[i], &(struct sigaction){.sa_handler = to, .sa_flags = SA_RESTART},
                      NULL);
    }
}

ost_status ost_recorder_start(ost_job *job, const char *given, ost_error *error)
{
    free(folder);
    if (!(folder = strdup(given)))
        return ost_fail_memory(error);
    sem_init(&wakeup, 0, 0);
    pthread_mutex_init(&writing, NULL);
    has_failed = is_signalled = is_terminated = false;
    recorded = job;
    owner = getpid();
    const ost_status status = ost_thread_start(&thread, "ost-recorder", serve, job, error);
    if (status == OST_OK)
        replace_handlers(SIG_DFL, handle);
    else
        recorded = NULL;
    return status;
}

void ost_recorder_note_failure(const ost_job *job)
{
    if (job != recorded)
        return;
    has_failed = true;
    sem_post(&wakeup);
}

void ost_recorder_stop(const ost_job *job)
{
    if (job != recorded || owner != getpid())
        return;
    pthread_mutex_lock(&writing);
    write_all(job, is_terminated ? "SIGTERM" : "shutdown");
    recorded = NULL;
    pthread_mutex_unlock(&writing);
    replace_handlers(handle, SIG_DFL);
    sem_post(&wakeup);
    pthread_join(thread, NULL);
    owner = 0;
    if (is_terminated)
        act_by_default(SIGTERM);
}
