/* The attributes of Group. None of them communicates, so they can be read after the job has
 * ended. */
#include "python/group/group.h"

#include "base/clock.h"
#include "python/args.h"

#define COMM_OF(self) (((ost_py_group *)(self))->comm)

static PyObject *get_rank(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromLong(COMM_OF(self)->position);
}

static PyObject *get_ranks(PyObject *self, void *Py_UNUSED(closure))
{
    return ost_py_ranks_to_list(&COMM_OF(self)->members);
}

static PyObject *get_nranks(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromLong(COMM_OF(self)->members.size);
}

static PyObject *get_world_size(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromLong(COMM_OF(self)->position < 0 ? -1 : COMM_OF(self)->members.size);
}

static PyObject *get_id(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromUnsignedLongLong(COMM_OF(self)->id);
}

static PyObject *get_name(PyObject *self, void *Py_UNUSED(closure))
{
    const ost_py_group *group = (ost_py_group *)self;
    return group->name ? Py_NewRef(group->name)
                       : PyUnicode_FromFormat("group_%llu", (unsigned long long)group->comm->id);
}

static PyObject *get_backend(PyObject *Py_UNUSED(self), void *Py_UNUSED(closure))
{
    return PyUnicode_FromString("orthostrat");
}

static PyObject *get_timeout(PyObject *self, void *Py_UNUSED(closure))
{
    const int64_t timeout = ((ost_py_group *)self)->timeout;
    return PyFloat_FromDouble(timeout == OST_FOREVER ? INFINITY
                                                     : (double)timeout / (double)OST_SECOND);
}

static PyObject *get_process_group(PyObject *self, void *Py_UNUSED(closure))
{
    if (COMM_OF(self)->position < 0)
        Py_RETURN_NONE;
    return ost_py_call_helper("orthostrat._interop.paddle_process_group", "ProcessGroup", "(O)",
                              self);
}

PyGetSetDef ost_py_group_attributes[] = {
    {"rank", get_rank, NULL, "This process's position in the group, or -1.", NULL},
    {"ranks", get_ranks, NULL, "The members' global ranks, by position.", NULL},
    {"nranks", get_nranks, NULL, "The number of members.", NULL},
    {"world_size", get_world_size, NULL, "The number of members, or -1 on a non-member.", NULL},
    {"id", get_id, NULL, "A hash of the channel and the ordered members; 0 for the world.", NULL},
    {"name", get_name, NULL, "The group's axes, or a name made from its id.", NULL},
    {"backend", get_backend, NULL, "Always 'orthostrat'; see backend_for.", NULL},
    {"timeout", get_timeout, NULL, "Seconds that this handle's calls may go without progress.",
     NULL},
    {"process_group", get_process_group, NULL,
     "This group behind Paddle's ProcessGroup protocol, or None on a non-member.", NULL},
    {0},
};

PyObject *ost_py_group_repr(PyObject *self)
{
    const ost_py_group *group = (ost_py_group *)self;
    char members[128] = "";
    ost_ranks_describe(&group->comm->members, members, sizeof members);
    return PyUnicode_FromFormat(
        "<Group %s%sranks=%s rank=%d id=%llu%s>", group->label, *group->label ? " " : "", members,
        group->comm->position, (unsigned long long)group->comm->id, group->closed ? " closed" : "");
}
