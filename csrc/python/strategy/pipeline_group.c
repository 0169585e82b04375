/* PPGroup: a stage of a pipeline, and its links to the stages on either side. */
#include "python/strategy/strategy_group.h"

#include "python/args.h"
#include "python/errors.h"
#include "python/group/entry.h"
#include "python/group/group.h"
#include "python/strategy/overridable.h"

PyTypeObject *ost_py_PPGroup;

static const struct {
    const char *method;
    bool sends;
    bool with_next; /* the neighbour is the next stage, not the previous one */
} LINKS[OST_LINK_COUNT] = {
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
    const ost_ranks pair = LINKS[link].with_next ? pair_of(member, member->rank, neighbour)
                                                 : pair_of(member, neighbour, member->rank);
    *peer = ost_ranks_find(&pair, neighbour);
    const char *direction = LINKS[link].sends == LINKS[link].with_next ? "forward" : "backward";
    PyObject *channel = PyUnicode_FromFormat("orthostrat.%s.%d", direction,
                                             LINKS[link].sends ? member->rank : neighbour);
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
        PyObject *group = new_link(member, link, LINKS[link].with_next ? next : prev, &peers[link]);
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

/* `tensors` has one entry per link, NULL where it is not used. `options` is wrap, sync_op and
 * stream, each NULL where it was not given. */
static PyObject *post(ost_py_strategy_group *self, PyObject *const tensors[OST_LINK_COUNT],
                      PyObject *const options[3])
{
    const int wrap = ost_py_flag(options[0], false);
    if (wrap < 0)
        return NULL;
    PyObject *const *fields = self->state.fields;
    PyObject *links = fields[OST_FIELD_LINKS];
    if (!links)
        return ost_py_uninitialised((PyObject *)self);
    if (links == Py_None)
        return PyErr_Format(ost_py_StrategyError, "this rank is in no pipeline of the PPGroup");
    ost_py_transfer transfers[OST_LINK_COUNT];
    size_t count = 0;
    for (int link = 0; link < OST_LINK_COUNT; link++) {
        if (!tensors[link])
            continue;
        const bool with_next = LINKS[link].with_next;
        if (!wrap &&
            fields[with_next ? OST_FIELD_IS_LAST_STAGE : OST_FIELD_IS_FIRST_STAGE] == Py_True)
            return PyErr_Format(PyExc_ValueError,
                                "%s on stage %S, which is the %s: pass wrap=True to reach the %s",
                                LINKS[link].method, fields[OST_FIELD_STAGE],
                                with_next ? "last" : "first", with_next ? "first" : "last");
        transfers[count++] = (ost_py_transfer){.group = PyTuple_GET_ITEM(links, link),
                                               .tensor = tensors[link],
                                               .peer = self->state.peers[link],
                                               .sends = LINKS[link].sends};
    }
    /* Another thread may initialise `self` again while this one waits. */
    Py_INCREF(links);
    PyObject *result = ost_py_exchange(transfers, count, options[1], options[2]);
    Py_DECREF(links);
    return result;
}

static PyObject *post_one(ost_py_strategy_group *self, int link, PyObject *const *args,
                          Py_ssize_t nargs, PyObject *kwnames)
{
    static ost_py_signature signatures[OST_LINK_COUNT];
    if (!signatures[link].function)
        signatures[link] = (ost_py_signature){.function = LINKS[link].method,
                                              .names = {"tensor", "wrap", "sync_op", "stream"},
                                              .required = 1,
                                              .positional = 1};
    PyObject *values[OST_PY_MAX_PARAMETERS], *tensors[OST_LINK_COUNT] = {0};
    if (ost_py_parse(&signatures[link], args, nargs, kwnames, values) < 0)
        return NULL;
    tensors[link] = values[0];
    return post(self, tensors, values + 1);
}

static PyObject *send_forward(ost_py_strategy_group *self, PyObject *const *args, Py_ssize_t nargs,
                              PyObject *kwnames)
{
    return post_one(self, OST_SEND_NEXT, args, nargs, kwnames);
}

static PyObject *recv_forward(ost_py_strategy_group *self, PyObject *const *args, Py_ssize_t nargs,
                              PyObject *kwnames)
{
    return post_one(self, OST_RECV_PREV, args, nargs, kwnames);
}

static PyObject *send_backward(ost_py_strategy_group *self, PyObject *const *args, Py_ssize_t nargs,
                               PyObject *kwnames)
{
    return post_one(self, OST_SEND_PREV, args, nargs, kwnames);
}

static PyObject *recv_backward(ost_py_strategy_group *self, PyObject *const *args, Py_ssize_t nargs,
                               PyObject *kwnames)
{
    return post_one(self, OST_RECV_NEXT, args, nargs, kwnames);
}

static PyObject *exchange(ost_py_strategy_group *self, PyObject *const *args, Py_ssize_t nargs,
                          PyObject *kwnames)
{
    static ost_py_signature signature = {
        .function = "exchange",
        .names = {[OST_SEND_NEXT] = "send_forward",
                  [OST_SEND_PREV] = "send_backward",
                  [OST_RECV_NEXT] = "recv_backward",
                  [OST_RECV_PREV] = "recv_forward",
                  [OST_LINK_COUNT] = "wrap",
                  "sync_op",
                  "stream"},
    };
    PyObject *values[OST_PY_MAX_PARAMETERS];
    if (ost_py_parse(&signature, args, nargs, kwnames, values) < 0)
        return NULL;
    for (int link = 0; link < OST_LINK_COUNT; link++)
        if (values[link] == Py_None)
            values[link] = NULL;
    return post(self, values, values + OST_LINK_COUNT);
}

#define OPTIONS "wrap=False, sync_op=True, stream=None)\n--\n\n"

static PyMethodDef methods[] = {
    {"send_forward", OST_PY_METHOD(send_forward), METH_FASTCALL | METH_KEYWORDS,
     "send_forward($self, /, tensor, *, " OPTIONS "Send to the next stage."},
    {"recv_forward", OST_PY_METHOD(recv_forward), METH_FASTCALL | METH_KEYWORDS,
     "recv_forward($self, /, tensor, *, " OPTIONS "Receive what the previous stage sent forward."},
    {"send_backward", OST_PY_METHOD(send_backward), METH_FASTCALL | METH_KEYWORDS,
     "send_backward($self, /, tensor, *, " OPTIONS "Send to the previous stage."},
    {"recv_backward", OST_PY_METHOD(recv_backward), METH_FASTCALL | METH_KEYWORDS,
     "recv_backward($self, /, tensor, *, " OPTIONS "Receive what the next stage sent backward."},
    {"exchange", OST_PY_METHOD(exchange), METH_FASTCALL | METH_KEYWORDS,
     "exchange($self, /, *, send_forward=None, recv_forward=None, send_backward=None, "
     "recv_backward=None, " OPTIONS "Post transfers together, so that none waits for another."},
    {0},
};

#define ADDED_PROPERTY(name, field, doc) \
    OST_PY_OVERRIDABLE(name, ost_py_strategy_group_get, (void *)(intptr_t)(field), doc)

static PyGetSetDef properties[] = {
    ADDED_PROPERTY("stage", OST_FIELD_STAGE, "This rank's position in its row as given."),
    ADDED_PROPERTY("is_first_stage", OST_FIELD_IS_FIRST_STAGE, "Whether stage is 0."),
    ADDED_PROPERTY("is_last_stage", OST_FIELD_IS_LAST_STAGE, "Whether no stage follows."),
    OST_PY_GROUP_PROPERTY("rank_of_prev_stage", OST_FIELD_PREV_RANK,
                          "The global rank before this one on the ring; None at degree 1."),
    OST_PY_GROUP_PROPERTY("rank_of_next_stage", OST_FIELD_NEXT_RANK,
                          "The global rank after this one on the ring; None at degree 1."),
    OST_PY_GROUP_PROPERTY("p2p_groups", OST_FIELD_P2P_GROUPS,
                          "(send_next, send_prev, recv_next, recv_prev); four None at degree 1."),
    ADDED_PROPERTY("embedding_group", OST_FIELD_EMBEDDING_GROUP,
                   "The group of the first and last stage; None on those between."),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_doc, "PPGroup" OST_PY_GROUP_SIGNATURE
                "This rank's stage of a pipeline. Each row lists its stages in order."},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0, NULL},
};

int ost_py_add_pipeline_group(PyObject *module)
{
    static PyType_Spec spec = {
        .name = "orthostrat.PPGroup", .flags = OST_PY_SUBCLASSABLE, .slots = slots};
    ost_py_PPGroup = ost_py_add_type(module, &spec, ost_py_StrategyGroupBase);
    return ost_py_PPGroup ? 0 : -1;
}
