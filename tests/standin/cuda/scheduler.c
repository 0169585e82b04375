/* Runs tasks once their predecessors are done, on as many threads as are needed at once. */
#include "driver.h"

#include <unistd.h>

vector_clock host_clock;

static uint64_t now;
static task *ready_head, **ready_end = &ready_head;
static int ready_count, free_workers;
static pthread_cond_t work_ready = PTHREAD_COND_INITIALIZER;
static pthread_cond_t task_done = PTHREAD_COND_INITIALIZER;

static void *worker(void *unused);

static void clock_join(vector_clock *clock, const vector_clock *other)
{
    for (int lane = 0; lane < LANES; lane++)
        if (clock->seen[lane] < other->seen[lane])
            clock->seen[lane] = other->seen[lane];
}

void work_release(standin_work *work)
{
    if (!work || --work->references > 0)
        return;
    if (work->finish)
        work->finish(work);
    STANDIN_EACH (range, work->ranges)
        standin_range_release(range);
    free(work->ranges.items);
    free(work->orders.items);
    free(work);
}

void task_assign(task **slot, task *value)
{
    task *old = *slot;
    if (value)
        value->references++;
    *slot = value;
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not follow the count
    if (old && --old->references == 0)
        free(old);
}

static bool needs_worker(const task *candidate)
{
    return candidate->work && candidate->work->run;
}

/* Any task may block for ever, so each ready one needs a thread of its own. */
static void dispatch(task *ready, bool caller_is_free)
{
    ready->next = NULL;
    *ready_end = ready;
    ready_end = &ready->next;
    if (++ready_count > free_workers) {
        free_workers++;
        pthread_detach(standin_spawn(worker, NULL));
    } else if (!caller_is_free || ready_count > 1) {
        pthread_cond_signal(&work_ready);
    }
}

/* Completes `first`, and with it every successor that has nothing to run. */
static void complete(task *first, bool on_worker)
{
    first->next = NULL;
    for (task *current = first, *rest; current; current = rest) {
        rest = current->next;
        current->done = true;
        work_release(current->work);
        STANDIN_EACH (successor, current->successors) {
            if (--(*successor)->pending)
                continue;
            if (needs_worker(*successor)) {
                dispatch(*successor, on_worker);
            } else {
                (*successor)->next = rest;
                rest = *successor;
            }
        }
        free(current->successors.items);
        if (current->watched)
            pthread_cond_broadcast(&task_done);
        task_assign(&current, NULL);
    }
}

static void *worker(void *unused)
{
    pthread_mutex_lock(&standin_mutex);
    for (;;) {
        while (!ready_head)
            pthread_cond_wait(&work_ready, &standin_mutex);
        task *current = ready_head;
        if (!(ready_head = current->next))
            ready_end = &ready_head;
        ready_count--;
        free_workers--;
        pthread_mutex_unlock(&standin_mutex);
        if (standin_settings.delay_us)
            usleep((useconds_t)standin_settings.delay_us);
        current->work->run(current->work);
        pthread_mutex_lock(&standin_mutex);
        free_workers++;
        complete(current, true);
    }
    return unused;
}

static void follow(task *later, task *earlier)
{
    if (!earlier)
        return;
    clock_join(&later->clock, &earlier->clock);
    if (!earlier->done) {
        STANDIN_PUSH(earlier->successors, later);
        later->pending++;
    }
}

task *task_start(standin_work *work, int lane, task_list after)
{
    task *fresh = standin_alloc(sizeof *fresh);
    /* One reference is the caller's, and one lasts until the task is done. */
    *fresh = (task){.references = 2, .work = work, .clock = host_clock};
    STANDIN_EACH (earlier, after)
        follow(fresh, *earlier);
    free(after.items);
    if (work) {
        work->references++;
        STANDIN_EACH (order, work->orders) {
            follow(fresh, (*order)->tail);
            task_assign(&(*order)->tail, fresh);
        }
        memory_record_uses(work, &fresh->clock, lane, ++now);
        fresh->clock.seen[lane] = now;
    }
    if (!fresh->pending && needs_worker(fresh))
        dispatch(fresh, false);
    else if (!fresh->pending)
        complete(fresh, false);
    return fresh; // NOLINT(clang-analyzer-unix.Malloc): the caller's reference keeps it
}

bool task_poll(task *awaited)
{
    if (awaited && awaited->done)
        clock_join(&host_clock, &awaited->clock);
    return !awaited || awaited->done;
}

void task_wait(task *awaited)
{
    task *held = NULL;
    task_assign(&held, awaited);
    while (!task_poll(held)) {
        held->watched = true;
        pthread_cond_wait(&task_done, &standin_mutex);
    }
    task_assign(&held, NULL);
}

void standin_order_close(standin_order *order)
{
    task_wait(order->tail);
    task_assign(&order->tail, NULL);
}
