/* The PPGroup type: sends and receives between a pipeline stage and the stages on either side. */
#include "python/strategy/strategy_group.h"

#include "python/args.h"
#include "python/collectives/entry.h"
#include "python/strategy/overridable.h"
#include "python/strategy/pipeline_links.h"
#include "python/strategy/pipeline_step.h"

/* `tensors` has one entry per link, NULL where it is not used. `options` is wrap, sync_op and
 * stream, each NULL where it was not given. */
static PyObject *post(ost_py_strategy_group *self, PyObject *const tensors[OST_LINK_COUNT],
                      PyObject *const options[3])
{
    const int wrap = ost_py_flag(options[0], false);
    if (wrap < 0)
        return NULL;
    PyObject *const *fields = self->state.fields;
    PyObject *links = ost_py_pipeline_links((PyObject *)self);
    if (!links)
        return NULL;
    ost_py_p2p_op ops[OST_LINK_COUNT];
    size_t count = 0;
    for (int link = 0; link < OST_LINK_COUNT; link++) {
        if (!tensors[link])
            continue;
        const bool with_next = ost_py_link_roles[link].with_next;
        if (!wrap &&
            fields[with_next ? OST_FIELD_IS_LAST_STAGE : OST_FIELD_IS_FIRST_STAGE] == Py_True)
            return PyErr_Format(PyExc_ValueError,
                                "%s on stage %S, which is the %s: pass wrap=True to reach the %s",
                                ost_py_link_roles[link].method, fields[OST_FIELD_STAGE],
                                with_next ? "last" : "first", with_next ? "first" : "last");
        ops[count++] = (ost_py_p2p_op){.group = PyTuple_GET_ITEM(links, link),
                                       .tensor = tensors[link],
                                       .peer = self->state.peers[link],
                                       .sends = ost_py_link_roles[link].sends};
    }
    /* Another thread may initialise `self` again while this one waits. */
    Py_INCREF(links);
    PyObject *result = ost_py_run_p2p(ops, count, options[1], options[2]);
    Py_DECREF(links);
    return result;
}

static PyObject *post_one(ost_py_strategy_group *self, int link, PyObject *const *args,
                          Py_ssize_t nargs, PyObject *kwnames)
{
    static ost_py_signature signatures[OST_LINK_COUNT];
    if (!signatures[link].function)
        signatures[link] = (ost_py_signature){.function = ost_py_link_roles[link].method,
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
    {"run", OST_PY_METHOD(ost_py_pipeline_run), METH_FASTCALL | METH_KEYWORDS,
     "run($self, /, forward, backward, micro_batches, *, empty, chunks=1, schedule='1f1b')\n--\n\n"
     "Run one step of the pipeline. Every stage calls it.\n\n"
     "forward(x, micro_batch, chunk) returns the output, and backward(dy, micro_batch, chunk)\n"
     "the input's gradient; the model's ends get None. backward=None leaves out the backward\n"
     "passes. empty(shape, dtype_name) makes a new tensor to receive into."},
    {"_run", OST_PY_METHOD(ost_py_pipeline_run_for_adapter), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"_refuse", ost_py_pipeline_refuse, METH_O, NULL},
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
