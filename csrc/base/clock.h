/* Monotonic time, in nanoseconds. */
#ifndef OST_BASE_CLOCK_H
#define OST_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

#define OST_MICROSECOND INT64_C(1000)
#define OST_MILLISECOND INT64_C(1000000)
#define OST_SECOND INT64_C(1000000000)
/* Small enough to be added to any time. */
#define OST_FOREVER (INT64_MAX / 2)

static inline int64_t ost_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * OST_SECOND + now.tv_nsec;
}

static inline struct timespec ost_timespec(int64_t time)
{
    return (struct timespec){.tv_sec = time / OST_SECOND, .tv_nsec = time % OST_SECOND};
}

/* A signal may end it early. */
static inline void ost_sleep(int64_t duration)
{
    const struct timespec span = ost_timespec(duration);
    nanosleep(&span, NULL);
}

#endif
