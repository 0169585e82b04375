/* Builds a PPGroup's stage, its four links, its embedding group and its control group. */
#include "python/strategy/pipeline_links.h"

#include "python/errors.h"
#include "python/group/group.h"

const ost_py_link_role ost_py_link_roles[OST_LINK_COUNT] = {
    [OST_SEND_NEXT] = {.method = "send_forward", .sends = true, .with_next = true},
    [OST_SEND_PREV] = {.method = "send_backward", .sends = true},
    [OST_RECV_NEXT] = {.method = "recv_backward", .with_next = true},
    [OST_RECV_PREV] = {.method = "recv_forward"},
};

/* `first` and then `second` in the order that the groups of `member` have; one rank if equal. */
static ost_ranks pair_of(const ost_py_membership *member, int32_t first, int32_t second)
{
    const ost_stride step = {.extent = first == second ? 1 : 2, .stride = second - first};
    ost_ranks pair = ost_ranks_strided(first, &step, 1);
    if (!member->keep_order)
        ost_ranks_sort(&pair);
    return pair;
}

/* At degree 2 all four links join one pair of ranks. The direction and the sender tell them apart,
 * and both ends know those without asking. */
static PyObject *new_link(const ost_py_membership *member, int link, int32_t neighbour,
                          int32_t *peer)
{
    const ost_ranks pair = ost_py_link_roles[link].with_next
                               ? pair_of(member, member->rank, neighbour)
                               : pair_of(member, neighbour, member->rank);
    *peer = ost_ranks_find(&pair, neighbour);
    const char *direction = ost_direction_name(ost_py_link_direction(&ost_py_link_roles[link]));
    PyObject *channel =
        PyUnicode_FromFormat(OST_PY_LINK_CHANNEL "%s.%d", direction,
                             ost_py_link_roles[link].sends ? member->rank : neighbour);
    PyObject *name = channel ? PyUnicode_FromFormat("%U.%s", member->name, direction) : NULL;
    PyObject *group = name ? ost_py_group_new(&pair, channel, name) : NULL;
    Py_XDECREF(channel);
    Py_XDECREF(name);
    return group;
}

static PyObject *new_links(const ost_py_membership *member, int32_t prev, int32_t next,
                           int32_t peers[OST_LINK_COUNT])
{
    PyObject *links = PyTuple_New(OST_LINK_COUNT);
    for (int link = 0; links && link < OST_LINK_COUNT; link++) {
        PyObject *group =
            new_link(member, link, ost_py_link_roles[link].with_next ? next : prev, &peers[link]);
        PyTuple_SET_ITEM(links, link, group);
        if (!group)
            Py_CLEAR(links);
    }
    return links;
}

static PyObject *new_embedding_group(const ost_py_membership *member)
{
    const ost_ranks *row = &member->row;
    const ost_ranks ends = pair_of(member, ost_ranks_at(row, 0), ost_ranks_at(row, row->size - 1));
    if (ost_ranks_find(&ends, member->rank) < 0)
        Py_RETURN_NONE;
    PyObject *name = PyUnicode_FromFormat("%U.embedding", member->name);
    PyObject *group = name ? ost_py_group_new(&ends, NULL, name) : NULL;
    Py_XDECREF(name);
    return group;
}

static PyObject *new_control_group(const ost_py_membership *member)
{
    PyObject *channel = PyUnicode_FromString("orthostrat.step");
    PyObject *group = channel ? ost_py_group_new(&member->row, channel, member->name) : NULL;
    Py_XDECREF(channel);
    return group;
}

/* Replaces a field by `value`, a new reference or NULL. */
static int set_field(ost_py_group_state *state, ost_py_group_field field, PyObject *value)
{
    Py_XSETREF(state->fields[field], value);
    return value ? 0 : -1;
}

static int build_stage(ost_py_group_state *state, const ost_py_membership *member)
{
    const int32_t degree = member->row.size, stage = ost_ranks_find(&member->row, member->rank);
    const int32_t prev = ost_ranks_at(&member->row, (stage > 0 ? stage : degree) - 1);
    const int32_t next = ost_ranks_at(&member->row, stage < degree - 1 ? stage + 1 : 0);
    if (set_field(state, OST_FIELD_STAGE, PyLong_FromLong(stage)) < 0 ||
        set_field(state, OST_FIELD_IS_FIRST_STAGE, PyBool_FromLong(stage == 0)) < 0 ||
        set_field(state, OST_FIELD_IS_LAST_STAGE, PyBool_FromLong(stage == degree - 1)) < 0 ||
        set_field(state, OST_FIELD_EMBEDDING_GROUP, new_embedding_group(member)) < 0 ||
        set_field(state, OST_FIELD_CONTROL, new_control_group(member)) < 0 ||
        set_field(state, OST_FIELD_LINKS, new_links(member, prev, next, state->peers)) < 0)
        return -1;
    if (degree == 1)
        return 0;
    if (set_field(state, OST_FIELD_PREV_RANK, PyLong_FromLong(prev)) < 0 ||
        set_field(state, OST_FIELD_NEXT_RANK, PyLong_FromLong(next)) < 0)
        return -1;
    return set_field(state, OST_FIELD_P2P_GROUPS, Py_NewRef(state->fields[OST_FIELD_LINKS]));
}

int ost_py_pipeline_build(ost_py_group_state *state, const ost_py_membership *member)
{
    if (member->row.size == 0 && member->longest_row > 1) {
        PyErr_Format(ost_py_StrategyError, "rank %d is in no pipeline of the PPGroup",
                     member->rank);
        return -1;
    }
    for (int field = OST_FIELD_STAGE; field < OST_FIELD_COUNT; field++) {
        const bool is_flag = field == OST_FIELD_IS_FIRST_STAGE || field == OST_FIELD_IS_LAST_STAGE;
        state->fields[field] = Py_NewRef(is_flag ? Py_False : Py_None);
    }
    if (set_field(state, OST_FIELD_P2P_GROUPS,
                  PyTuple_Pack(OST_LINK_COUNT, Py_None, Py_None, Py_None, Py_None)) < 0)
        return -1;
    return member->row.size ? build_stage(state, member) : 0;
}
