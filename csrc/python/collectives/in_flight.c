/* The list of CPU work in flight, and the check for aliasing against it. */
#include "python/collectives/in_flight.h"

#include "comm/drive.h"
#include "comm/failure.h"
#include "op/aliasing.h"
#include "python/errors.h"

/* Checking all earlier work would make posting many calls quadratic. */
enum { MOST_CHECKED = 64 };

ost_py_work *ost_py_newest_in_flight;

void ost_py_in_flight_add(ost_py_work *work)
{
    if ((work->older = ost_py_newest_in_flight))
        work->older->place = &work->older;
    work->place = &ost_py_newest_in_flight;
    ost_py_newest_in_flight = work;
}

void ost_py_in_flight_remove(ost_py_work *work)
{
    if (work->place && (*work->place = work->older))
        work->older->place = work->place;
    work->place = NULL;
}

static bool may_race(const ost_request *earlier, const ost_request *later)
{
    const ost_kind first = earlier->op.kind, second = later->op.kind;
    /* Programs receive what they do not need into one scratch tensor. */
    if (first == OST_RECV && second == OST_RECV)
        return false;
    if (ost_rules[first].pairwise || ost_rules[second].pairwise)
        return true;
    return earlier->comm != later->comm &&
           (earlier->ordering == OST_ORDER_NEVER || later->ordering == OST_ORDER_NEVER);
}

/* The request may have finished without the progress thread having noticed. */
static bool is_still_pending(const ost_request *request)
{
    if (ost_job_is_inherited(request->comm->job))
        return false;
    ost_comm_lock(request->comm);
    ost_links_drive(request->comm);
    ost_comm_unlock(request->comm);
    return ost_request_is_queued(request);
}

static int refuse(const ost_request *earlier, const ost_request *later)
{
    ost_error error;
    ost_error_set(&error, OST_ERR_VALUE, "the task of ");
    ost_op_describe(&earlier->op, error.message, sizeof error.message);
    ost_error_append(&error,
                     "%s%s is still using this memory, and one of the two calls writes to it; wait "
                     "for that task first",
                     *earlier->group_name ? " on group " : "", earlier->group_name);
    ost_error_prefix_group(later->comm, later->group_name, ost_rules[later->op.method].name,
                           &error);
    ost_py_raise(&error);
    return -1;
}

int ost_py_in_flight_check(const ost_py_work *work)
{
    const ost_request *later = &work->request;
    int checked = 0;
    for (ost_py_work *each = ost_py_newest_in_flight, *next; each && checked < MOST_CHECKED;
         each = next) {
        next = each->older;
        const ost_request *earlier = &each->request;
        if (!ost_request_is_queued(earlier)) {
            ost_py_in_flight_remove(each);
            continue;
        }
        checked++;
        ost_error error;
        if (may_race(earlier, later) &&
            ost_aliasing_check((const ost_op *[]){&earlier->op, &later->op}, 2, &error) ==
                OST_ERR_VALUE &&
            is_still_pending(earlier))
            return refuse(earlier, later);
    }
    return 0;
}
