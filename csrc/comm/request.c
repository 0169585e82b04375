#include "comm/request.h"

enum { HOLDERS = OST_HELD_BY_CALLER | OST_HELD_BY_QUEUE | OST_HELD_BY_BACKEND };

/* Not the job's: a device may let go of a request after its job has ended. */
static ost_request *_Atomic unheld;

bool ost_request_abandon(ost_request *request)
{
    if ((request->state & HOLDERS) == OST_HELD_BY_CALLER)
        return true;
    const unsigned before = atomic_fetch_and(&request->state, ~(unsigned)OST_HELD_BY_CALLER);
    return (before & HOLDERS) == OST_HELD_BY_CALLER;
}

void ost_request_release(ost_request *request, unsigned holder)
{
    if ((atomic_fetch_and(&request->state, ~holder) & HOLDERS) != holder)
        return;
    request->next = unheld;
    while (!atomic_compare_exchange_weak(&unheld, &request->next, request))
        continue;
}

ost_request *ost_requests_reclaim(void)
{
    return unheld ? atomic_exchange(&unheld, NULL) : NULL;
}
