/* The error for a second thread in a group's blocking collective. */
#include "python/collectives/blocking.h"

#include "comm/failure.h"
#include "python/errors.h"

int ost_py_blocking_refuse(const ost_py_group *group, ost_kind method)
{
    ost_error error;
    ost_error_set(&error, OST_ERR_BACKEND,
                  "another thread is inside a collective on this group, and the members could not "
                  "agree on which came first; give each thread a group of its own, with "
                  "new_group(ranks, channel=...)");
    ost_error_prefix_group(group->comm, group->label, ost_rules[method].name, &error);
    ost_py_raise(&error);
    return -1;
}
