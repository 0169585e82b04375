#include "base/bell.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

void ost_bell_sleep(ost_bell *bell, uint32_t armed_word, int64_t duration)
{
    const struct timespec span = ost_timespec(duration);
    syscall(SYS_futex, &bell->word, FUTEX_WAIT, armed_word, &span, NULL, 0);
}

void ost_bell_wake(ost_bell *bell, uint32_t armed)
{
    /* Adding one disarms and counts. If that fails, another ringer has done it and will wake. */
    if (atomic_compare_exchange_strong(&bell->word, &armed, armed + 1))
        syscall(SYS_futex, &bell->word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
