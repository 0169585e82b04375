/* broadcast_object and all_gather_object. */
#include "python/collectives/objects.h"

#include "python/args.h"
#include "python/collectives/blocking.h"
#include "python/collectives/entry.h"
#include "python/errors.h"

static PyObject *dump(PyObject *object)
{
    return ost_py_call_helper("pickle", "dumps", "(Oi)", object, 5);
}

static PyObject *load(PyObject *pickled)
{
    return ost_py_call_helper("pickle", "loads", "(O)", pickled);
}

static int run(PyObject *group, ost_py_call call)
{
    PyObject *none = ost_py_run(group, &call);
    Py_XDECREF(none);
    return none ? 0 : -1;
}

/* A buffer that holds `count` lengths, the first being that of `pickled` if there is one. */
static PyObject *new_lengths(PyObject *pickled, Py_ssize_t count)
{
    PyObject *lengths = PyByteArray_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(Py_ssize_t));
    const Py_ssize_t first = pickled ? PyBytes_GET_SIZE(pickled) : 0;
    if (lengths)
        memcpy(PyByteArray_AS_STRING(lengths), &first, sizeof first);
    return lengths;
}

static PyObject *new_room(PyObject *lengths, Py_ssize_t index)
{
    Py_ssize_t length;
    memcpy(&length, PyByteArray_AS_STRING(lengths) + index * (Py_ssize_t)sizeof length,
           sizeof length);
    /* With check=False, nothing compares the calls of members that share only NCCL. */
    if (length <= 0)
        return PyErr_Format(ost_py_BackendError,
                            "an object's length arrived as %zd: the members made different calls, "
                            "or one gave up; close the group",
                            length);
    return PyByteArray_FromStringAndSize(NULL, length);
}

static PyObject *broadcast_object(PyObject *group, PyObject *object, PyObject *root)
{
    int64_t position;
    if (ost_py_integer(root, "root", &position) < 0)
        return NULL;
    const bool is_root = position == ((ost_py_group *)group)->comm->position;
    PyObject *pickled = is_root ? dump(object) : NULL;
    PyObject *length = pickled || !is_root ? new_lengths(pickled, 1) : NULL;
    ost_py_call call = {.method = OST_BROADCAST_OBJECT, .tensor = length, .root = root};
    PyObject *result = NULL;
    if (length && run(group, call) == 0 && (is_root || (pickled = new_room(length, 0)))) {
        call.tensor = pickled;
        if (run(group, call) == 0)
            result = is_root ? Py_NewRef(object) : load(pickled);
    }
    Py_XDECREF(pickled);
    Py_XDECREF(length);
    return result;
}

/* Returns a list of every member's pickle. */
static PyObject *gather_pickles(PyObject *group, PyObject *pickled, Py_ssize_t size)
{
    PyObject *length = new_lengths(pickled, 1);
    PyObject *lengths = length ? new_lengths(NULL, size) : NULL;
    ost_py_call call = {.method = OST_ALL_GATHER_OBJECT, .tensor = length, .out = lengths};
    PyObject *rooms = lengths && run(group, call) == 0 ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; rooms && i < size; i++) {
        PyObject *room = new_room(lengths, i);
        if (!room || PyList_Append(rooms, room) < 0)
            Py_CLEAR(rooms);
        Py_XDECREF(room);
    }
    call.tensor = pickled;
    call.out = rooms;
    if (rooms && run(group, call) < 0)
        Py_CLEAR(rooms);
    Py_XDECREF(length);
    Py_XDECREF(lengths);
    return rooms;
}

static PyObject *all_gather_object(PyObject *group, PyObject *object)
{
    const Py_ssize_t size = ((ost_py_group *)group)->comm->members.size;
    PyObject *pickled = dump(object);
    PyObject *objects = pickled ? gather_pickles(group, pickled, size) : NULL;
    Py_XDECREF(pickled);
    for (Py_ssize_t i = 0; objects && i < size; i++) {
        PyObject *loaded = load(PyList_GET_ITEM(objects, i));
        if (!loaded || PyList_SetItem(objects, i, loaded) < 0)
            Py_CLEAR(objects);
    }
    return objects;
}

/* No other thread may come between an object's two calls. */
static PyObject *run_both(PyObject *object, ost_kind method, PyObject *value, PyObject *root)
{
    const ost_py_group *group = (ost_py_group *)object;
    ost_comm *comm = group->comm;
    const void **entered;
    if (ost_py_blocking_begin(group, comm, method, !comm->job->settings.cpu_backend, &entered) < 0)
        return NULL;
    ost_comm_retain(comm);
    PyObject *result =
        root ? broadcast_object(object, value, root) : all_gather_object(object, value);
    ost_py_blocking_end(entered);
    ost_comm_release(comm);
    return result;
}

PyObject *ost_py_broadcast_object(PyObject *group, PyObject *object, PyObject *root)
{
    return run_both(group, OST_BROADCAST_OBJECT, object, root);
}

PyObject *ost_py_all_gather_object(PyObject *group, PyObject *object)
{
    return run_both(group, OST_ALL_GATHER_OBJECT, object, NULL);
}
