/* The library's own threads. */
#ifndef OST_BASE_THREAD_H
#define OST_BASE_THREAD_H

#include <pthread.h>

#include "base/error.h"

/* Starts a thread that receives no signals, so that they reach the program's own threads. It is
 * detached if `thread` is NULL. `name` has at most 15 characters. */
OST_CHECKED ost_status ost_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                        void *argument, ost_error *error);

/* A condition whose deadlines are on ost_now's clock. */
void ost_condition_init(pthread_cond_t *condition);

#endif
