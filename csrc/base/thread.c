#include "base/thread.h"

#include <signal.h>
#include <string.h>

ost_status ost_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                            void *argument, ost_error *error)
{
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t started;
    const int code = pthread_create(&started, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (code != 0)
        return ost_fail(error, OST_ERR_BACKEND, "cannot start a thread: %s", strerror(code));
    pthread_setname_np(started, name);
    if (thread)
        *thread = started;
    else
        pthread_detach(started);
    return OST_OK;
}

void ost_condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &monotonic);
    pthread_condattr_destroy(&monotonic);
}
