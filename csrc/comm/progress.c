#include "comm/progress.h"

#include "base/clock.h"
#include "base/thread.h"
#include "comm/drive.h"
#include "comm/failure.h"

static const int64_t DEVICE_POLL_INTERVAL = 10 * OST_MILLISECOND;
/* Brief, and with no yielding: this thread takes its time from one that computes, and a sleeping
 * thread that is woken gets a core sooner than one that has yielded. */
static const int64_t SPIN = 20 * OST_MICROSECOND;

typedef struct {
    int64_t armed_at;
    int64_t device_poll_at; /* the time if devices are to be polled, else 0 */
    bool advanced;
    bool has_cpu_work, needs_polling;
} sweep;

static void drive_lane(ost_lane *lane, sweep *pass)
{
    if (!lane->head || lane->waiters > 0)
        return;
    if (!lane->link->backend->on_device) {
        pass->advanced |= ost_lane_drive(lane, pass->armed_at);
        /* A receive from any source may have moved to a lane that this sweep has passed. */
        pass->has_cpu_work |= lane->head || lane->link->kind == OST_LINK_ANY_SOURCE;
        pass->needs_polling |= lane->link->backend->needs_polling;
    } else if (pass->device_poll_at) {
        while (ost_lane_drive(lane, pass->device_poll_at))
            continue;
    }
}

/* Returns whether `comm` still has requests or graphs. If not, another thread may register it anew
 * at once. */
static bool drive_comm(ost_comm *comm, sweep *pass)
{
    ost_comm_lock(comm);
    bool has_graphs = false;
    for (ost_link *link = comm->links; link; link = link->next) {
        for (size_t i = 0; i < OST_LENGTH(link->lanes); i++)
            drive_lane(&link->lanes[i], pass);
        if (link->replay_timeout && pass->device_poll_at && !link->lanes[0].head &&
            !link->lanes[1].head)
            ost_failure_guard_replays(link, pass->device_poll_at);
        has_graphs |= link->replay_timeout != 0;
    }
    const bool busy = comm->is_registered = comm->pending > 0 || has_graphs;
    ost_comm_unlock(comm);
    return busy;
}

static void drive_all(ost_comm **list, sweep *pass)
{
    while (*list) {
        ost_comm *comm = *list, *next = comm->next_registered;
        if (drive_comm(comm, pass)) {
            list = &comm->next_registered;
        } else {
            *list = next;
            ost_comm_release(comm);
        }
    }
}

/* Adds new arrivals to `list`, after sleeping until `until` if that is not 0. False at the end. */
static bool take_arrivals(ost_progress *progress, ost_comm **list, int64_t until)
{
    pthread_mutex_lock(&progress->lock);
    if (until && !progress->woken && !progress->stopping) {
        const struct timespec deadline = ost_timespec(until);
        pthread_cond_timedwait(&progress->wake, &progress->lock, &deadline);
    }
    progress->woken = false;
    while (progress->arrivals) {
        ost_comm *comm = progress->arrivals;
        progress->arrivals = comm->next_registered;
        comm->next_registered = *list;
        *list = comm;
    }
    const bool goes_on = *list || !progress->stopping;
    pthread_mutex_unlock(&progress->lock);
    return goes_on;
}

static void *run(void *argument)
{
    ost_progress *progress = argument;
    const ost_backoff fresh = {.bell = progress->bell, .spin = SPIN};
    ost_backoff backoff = fresh;
    ost_comm *list = NULL;
    int64_t next_device_poll = 0, sleep_until = 0;
    while (take_arrivals(progress, &list, sleep_until)) {
        const int64_t now = ost_now();
        sweep pass = {.armed_at = backoff.armed_at,
                      .device_poll_at = now >= next_device_poll ? now : 0};
        if (pass.device_poll_at)
            next_device_poll = now + DEVICE_POLL_INTERVAL;
        drive_all(&list, &pass);
        if (pass.has_cpu_work) {
            backoff.wakeup = pass.needs_polling ? OST_WAKEUP_POLL : OST_WAKEUP_BELL;
            ost_backoff_step(&backoff, pass.advanced);
            sleep_until = 0;
        } else {
            backoff = fresh;
            sleep_until = list ? next_device_poll : OST_FOREVER;
        }
    }
    return NULL;
}

void ost_progress_init(ost_progress *progress, ost_bell *bell)
{
    progress->bell = bell;
    pthread_mutex_init(&progress->lock, NULL);
    ost_condition_init(&progress->wake);
}

ost_status ost_progress_start(ost_progress *progress, ost_error *error)
{
    if (progress->running)
        return OST_OK;
    ost_status status = OST_OK;
    pthread_mutex_lock(&progress->lock);
    if (!progress->running && !progress->stopping) {
        status = ost_thread_start(&progress->thread, "ost-progress", run, progress, error);
        progress->running = status == OST_OK;
    }
    pthread_mutex_unlock(&progress->lock);
    return status;
}

/* Releases the lock. */
static void wake(ost_progress *progress)
{
    progress->woken = true;
    pthread_mutex_unlock(&progress->lock);
    pthread_cond_signal(&progress->wake);
    ost_bell_ring(progress->bell);
}

void ost_progress_register(ost_progress *progress, ost_comm *comm, bool urgent)
{
    if (comm->is_registered && !urgent)
        return;
    pthread_mutex_lock(&progress->lock);
    if (!comm->is_registered) {
        comm->is_registered = true;
        ost_comm_retain(comm);
        comm->next_registered = progress->arrivals;
        progress->arrivals = comm;
    }
    wake(progress);
}

void ost_progress_stop(ost_progress *progress)
{
    pthread_mutex_lock(&progress->lock);
    progress->stopping = true;
    wake(progress);
    if (progress->running)
        pthread_join(progress->thread, NULL);
}
