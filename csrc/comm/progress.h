/* The progress thread. It drives the requests that no caller is waiting for, and is the watchdog of
 * those on devices. It starts with the first such request, and sleeps while there are no requests
 * and no graphs. */
#ifndef OST_COMM_PROGRESS_H
#define OST_COMM_PROGRESS_H

#include <pthread.h>

#include "base/bell.h"
#include "comm/request.h"

typedef struct {
    ost_bell *bell;
    pthread_mutex_t lock; /* may be taken while holding a communicator's */
    pthread_cond_t wake;
    pthread_t thread;
    _Atomic bool running;
    bool stopping, woken;
    ost_comm *arrivals;
} ost_progress;

void ost_progress_init(ost_progress *progress, ost_bell *bell);

/* Starts the thread if need be. Call it before posting anything that may be left to the thread. */
OST_CHECKED ost_status ost_progress_start(ost_progress *progress, ost_error *error);

/* Has the thread drive `comm`, whose lock is held, until its lanes are empty. Unless `urgent`, a
 * thread that is watching it already is not woken. */
void ost_progress_register(ost_progress *progress, ost_comm *comm, bool urgent);

/* Every communicator must be closed first. */
void ost_progress_stop(ost_progress *progress);

#endif
