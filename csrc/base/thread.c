#include "base/thread.h"

#include <signal.h>
#include <string.h>

/* NCCL's guide asks for this much. Under `ulimit -s unlimited`, glibc's default is only 2 MiB. */
static const size_t MIN_STACK_BYTES = (size_t)8 << 20U;

static int create(pthread_t *thread, void *(*run)(void *), void *argument)
{
    pthread_attr_t attributes;
    int code = pthread_attr_init(&attributes);
    if (code != 0)
        return code;
    size_t bytes = 0;
    pthread_attr_getstacksize(&attributes, &bytes);
    if (bytes < MIN_STACK_BYTES)
        pthread_attr_setstacksize(&attributes, MIN_STACK_BYTES);
    code = pthread_create(thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    return code;
}

ost_status ost_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                            void *argument, ost_error *error)
{
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t started;
    const int code = create(&started, run, argument);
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
