/* OrthogonalStrategy.connect. All groups start together, so none waits its turn behind another. */
#include "python/strategy.h"

#include "python/device.h"
#include "python/dispatch.h"
#include "python/strategy_group.h"

/* `groups` maps ids to handles, so that a communicator that several share is connected once. */
static int add_group(PyObject *groups, PyObject *group)
{
    if (group == Py_None)
        return 0;
    PyObject *id = PyObject_GetAttrString(group, "id");
    const int result = id && PyDict_SetDefault(groups, id, group) ? 0 : -1;
    Py_XDECREF(id);
    return result;
}

/* `owner` is what a factory returned. The groups of a foreign object are its own business. */
static int add_groups_of(PyObject *groups, PyObject *owner)
{
    if (!PyObject_TypeCheck(owner, ost_py_StrategyGroupBase))
        return 0;
    const ost_py_group_state *state = &((ost_py_strategy_group *)owner)->state;
    PyObject *handles = Py_XNewRef(state->fields[OST_FIELD_HANDLES]);
    PyObject *links = Py_XNewRef(state->fields[OST_FIELD_P2P_GROUPS]);
    int result = 0;
    for (Py_ssize_t i = 0; result == 0 && handles && i < PyTuple_GET_SIZE(handles); i++)
        result = add_group(groups, PyTuple_GET_ITEM(handles, i));
    for (int link = 0; result == 0 && links && link < OST_LINK_COUNT; link++)
        result = add_group(groups, PyTuple_GET_ITEM(links, link));
    Py_XDECREF(handles);
    Py_XDECREF(links);
    return result;
}

static int collect_groups(PyObject *groups, const ost_py_strategy_state *state)
{
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(state->axis_groups); i++)
        if (add_groups_of(groups, PyList_GET_ITEM(state->axis_groups, i)) < 0)
            return -1;
    PyObject *owner;
    for (Py_ssize_t position = 0; PyDict_Next(state->fused_groups, &position, NULL, &owner);)
        if (add_groups_of(groups, owner) < 0)
            return -1;
    return 0;
}

static int read_device(PyObject *device, int32_t *index)
{
    *index = OST_HOST;
    if (device == Py_None)
        return 0;
    PyObject *value = ost_py_call_helper("orthostrat._tensors", "device_index", "(O)", device);
    const int parsed = value ? PyArg_Parse(value, "i", index) : 0;
    Py_XDECREF(value);
    return parsed ? 0 : -1;
}

/* The caller releases `*work`, even on failure. */
static int prepare(ost_py_work **work, PyObject *group, int32_t device)
{
    if (!(*work = ost_py_work_new((ost_py_group *)group, &(ost_py_call){.method = OST_CONNECT})))
        return -1;
    if (device == OST_HOST)
        return 0;
    ost_request *request = &(*work)->request;
    request->op.device = device;
    request->backend = request->comm->job->settings.device_backend;
    return ost_py_device_prepare(request->comm, &request->op);
}

static int connect_groups(PyObject *groups, int32_t device)
{
    ost_py_work **works = calloc((size_t)PyDict_GET_SIZE(groups) + 1, sizeof(ost_py_work *));
    if (!works) {
        PyErr_NoMemory();
        return -1;
    }
    int result = 0;
    size_t count = 0;
    PyObject *group;
    for (Py_ssize_t position = 0; result == 0 && PyDict_Next(groups, &position, NULL, &group);)
        result = prepare(&works[count++], group, device);
    if (result == 0)
        result = ost_py_dispatch(works, count, true);
    for (size_t i = 0; works[i]; i++)
        ost_py_work_release(works[i]);
    free(works);
    return result;
}

int ost_py_strategy_connect(const ost_py_strategy_state *state, PyObject *device)
{
    int32_t index;
    PyObject *groups = read_device(device, &index) < 0 ? NULL : PyDict_New();
    if (!groups)
        return -1;
    const int result = collect_groups(groups, state) < 0 ? -1 : connect_groups(groups, index);
    Py_DECREF(groups);
    return result;
}
