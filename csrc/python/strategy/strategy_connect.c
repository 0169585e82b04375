/* OrthogonalStrategy.connect: finds the groups that a strategy has declared. */
#include "python/strategy/strategy.h"

#include "python/collectives/connect.h"
#include "python/strategy/strategy_group.h"

/* Each maps ids to handles, so that a communicator that several share is connected once. */
typedef struct {
    PyObject *collective, *pipeline;
} declared;

static int add_group(PyObject *groups, PyObject *group)
{
    if (group == Py_None)
        return 0;
    PyObject *id = PyObject_GetAttrString(group, "id");
    const int result = id && PyDict_SetDefault(groups, id, group) ? 0 : -1;
    Py_XDECREF(id);
    return result;
}

/* `owner` is what a factory returned. Objects of other classes connect their own groups. */
static int add_groups_of(declared groups, PyObject *owner)
{
    if (!PyObject_TypeCheck(owner, ost_py_StrategyGroupBase))
        return 0;
    const ost_py_group_state *state = &((ost_py_strategy_group *)owner)->state;
    PyObject *handles = Py_XNewRef(state->fields[OST_FIELD_HANDLES]);
    PyObject *links = Py_XNewRef(state->fields[OST_FIELD_P2P_GROUPS]);
    int result = 0;
    for (Py_ssize_t i = 0; result == 0 && handles && i < PyTuple_GET_SIZE(handles); i++)
        result = add_group(groups.collective, PyTuple_GET_ITEM(handles, i));
    for (int link = 0; result == 0 && links && link < OST_LINK_COUNT; link++)
        result = add_group(groups.pipeline, PyTuple_GET_ITEM(links, link));
    Py_XDECREF(handles);
    Py_XDECREF(links);
    return result;
}

static int collect_groups(declared groups, const ost_py_strategy_state *state)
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

static int connect_groups(declared groups, PyObject *device)
{
    const Py_ssize_t most = PyDict_GET_SIZE(groups.collective) + PyDict_GET_SIZE(groups.pipeline);
    ost_py_connection *connections = calloc((size_t)most + 1, sizeof *connections);
    if (!connections) {
        PyErr_NoMemory();
        return -1;
    }
    size_t count = 0;
    PyObject *group;
    for (Py_ssize_t position = 0; PyDict_Next(groups.collective, &position, NULL, &group);)
        connections[count++] = (ost_py_connection){.group = group};
    for (Py_ssize_t position = 0; PyDict_Next(groups.pipeline, &position, NULL, &group);)
        connections[count++] = (ost_py_connection){.group = group, .for_p2p = true};
    const int result = ost_py_connect(connections, count, device);
    free(connections);
    return result;
}

int ost_py_strategy_connect(const ost_py_strategy_state *state, PyObject *device)
{
    const declared groups = {.collective = PyDict_New(), .pipeline = PyDict_New()};
    int result = groups.collective && groups.pipeline ? collect_groups(groups, state) : -1;
    if (result == 0)
        result = connect_groups(groups, device);
    Py_XDECREF(groups.collective);
    Py_XDECREF(groups.pipeline);
    return result;
}
