#include "comm/unhandled.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct entry {
    struct entry *next;
    uint64_t handle;
    ost_unhandled_kind kind;
    bool was_raised;
    ost_error failure;
} entry;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static entry *oldest;
static uint64_t last_handle;
/* So that one failure is kept even with no memory to be had. It is free while its handle is 0. */
static entry reserve;

static void forget_parents(void)
{
    pthread_mutex_init(&lock, NULL);
    oldest = NULL;
    reserve.handle = 0;
}

static void register_fork_handler(void)
{
    pthread_atfork(NULL, NULL, forget_parents);
}

static void acquire(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handler);
    pthread_mutex_lock(&lock);
}

uint64_t ost_unhandled_add(const ost_error *failure, ost_unhandled_kind kind)
{
    acquire();
    const uint64_t handle = ++last_handle;
    entry *added = reserve.handle ? malloc(sizeof *added) : &reserve, **end = &oldest;
    while (*end)
        end = &(*end)->next;
    if ((*end = added))
        *added = (entry){.handle = handle, .kind = kind, .failure = *failure};
    pthread_mutex_unlock(&lock);
    return handle;
}

/* Returns where the next one is. */
static entry **end_if(bool ends, entry **place)
{
    entry *ended = *place;
    if (!ends)
        return &ended->next;
    *place = ended->next;
    ended->handle = 0;
    if (ended != &reserve)
        free(ended);
    return place;
}

void ost_unhandled_note_raised(uint64_t handle)
{
    acquire();
    for (entry **place = &oldest, *each; (each = *place);) {
        each->was_raised |= each->handle == handle;
        place = end_if(each->handle == handle && !each->kind.taints_device, place);
    }
    pthread_mutex_unlock(&lock);
}

void ost_unhandled_note_connection(uint64_t group, bool on_device)
{
    acquire();
    for (entry **place = &oldest, *each; (each = *place);) {
        const bool goes_on = each->kind.taints_device ? on_device : each->kind.group == group;
        place = end_if(each->was_raised && goes_on, place);
    }
    pthread_mutex_unlock(&lock);
}

void ost_unhandled_clear(bool only_raised)
{
    acquire();
    for (entry **place = &oldest; *place;)
        place = end_if(!only_raised || (*place)->was_raised, place);
    pthread_mutex_unlock(&lock);
}

ost_status ost_unhandled_check(bool for_save, ost_error *error)
{
    ost_status status = OST_OK;
    acquire();
    for (entry *each = oldest; each; each = each->next) {
        if (for_save && !each->kind.refuses_saves)
            continue;
        if (status == OST_OK)
            *error = each->failure;
        status = error->status;
        each->was_raised = true;
    }
    pthread_mutex_unlock(&lock);
    return status;
}

bool ost_unhandled_fails_exit(void (*report)(const ost_error *failure))
{
    bool fails = false;
    acquire();
    for (entry *each = oldest; each; each = each->next) {
        if (each->was_raised || !each->kind.fails_exit)
            continue;
        if (!each->kind.was_printed)
            report(&each->failure);
        fails = each->kind.was_printed = true;
    }
    pthread_mutex_unlock(&lock);
    return fails;
}
