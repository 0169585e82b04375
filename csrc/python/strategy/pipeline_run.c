/* PPGroup.run: follows the schedule's ticks, and calls the user's passes. */
#include "python/strategy/pipeline_step.h"

#include "python/args.h"
#include "python/collectives/entry.h"
#include "python/collectives/task.h"
#include "python/errors.h"
#include "python/strategy/pipeline_links.h"
#include "python/strategy/schedule_type.h"
#include "python/tensor/view.h"

/* The step takes references of its own, as a pass could initialise `self` again. */
static int open_step(ost_py_step *step, PyObject *self)
{
    const ost_py_group_state *state = &((ost_py_strategy_group *)self)->state;
    PyObject *links = ost_py_pipeline_links(self);
    if (!links)
        return -1;
    *step = (ost_py_step){.control = (ost_py_group *)Py_NewRef(state->fields[OST_FIELD_CONTROL])};
    step->stage = step->control->comm->position;
    for (int link = 0; link < OST_LINK_COUNT; link++)
        step->links[link] =
            (ost_py_step_link){.group = (ost_py_group *)Py_NewRef(PyTuple_GET_ITEM(links, link)),
                               .peer = state->peers[link]};
    return 0;
}

static void close_step(ost_py_step *step)
{
    for (int direction = 0; direction < OST_DIRECTION_COUNT; direction++) {
        Py_XDECREF(step->flows[direction].pending);
        Py_XDECREF(step->flows[direction].arrived);
    }
    for (int link = 0; link < OST_LINK_COUNT; link++)
        Py_DECREF(step->links[link].group);
    Py_XDECREF(step->headers);
    Py_DECREF(step->control);
}

static int require_callable(PyObject *given, const char *name)
{
    if (!given)
        PyErr_Format(PyExc_TypeError, "run() needs the keyword argument '%s'", name);
    else if (!PyCallable_Check(given))
        PyErr_Format(PyExc_TypeError, "%s must be a function, not %s", name,
                     Py_TYPE(given)->tp_name);
    return PyErr_Occurred() ? -1 : 0;
}

static int read_arguments(ost_py_step *step, PyObject *const *args, Py_ssize_t nargs,
                          PyObject *kwnames)
{
    enum { FORWARD, BACKWARD, MICRO_BATCHES, EMPTY, CHUNKS, SCHEDULE };
    static ost_py_signature signature = {
        .function = "run",
        .names = {"forward", "backward", "micro_batches", "empty", "chunks", "schedule"},
        .required = 3,
        .positional = 3};
    PyObject *given[OST_PY_MAX_PARAMETERS];
    if (ost_py_parse(&signature, args, nargs, kwnames, given) < 0 ||
        require_callable(given[FORWARD], "forward") < 0 ||
        (given[BACKWARD] != Py_None && require_callable(given[BACKWARD], "backward") < 0) ||
        require_callable(given[EMPTY], "empty") < 0)
        return -1;
    step->flows[OST_FORWARD].pass = given[FORWARD];
    step->flows[OST_BACKWARD].pass = given[BACKWARD];
    step->directions = given[BACKWARD] == Py_None ? 1 : OST_DIRECTION_COUNT;
    step->empty = given[EMPTY];
    for (int direction = 0; direction < OST_DIRECTION_COUNT; direction++)
        if (!(step->flows[direction].arrived = PyList_New(0)))
            return -1;
    return ost_py_read_schedule(given[SCHEDULE], step->control->comm->members.size,
                                given[MICRO_BATCHES], given[CHUNKS], &step->pipeline);
}

static PyObject *take_input(ost_py_step_flow *flow)
{
    PyObject *input = PyList_GET_ITEM(flow->arrived, flow->taken);
    PyList_SET_ITEM(flow->arrived, flow->taken++, Py_NewRef(Py_None));
    return input;
}

/* It waits for the last send this way too, so a pass may write into the tensor that it returned
 * before. Transfers the other way go on beside it. */
static PyObject *run_pass(ost_py_step *step, ost_pass pass, ost_header *header)
{
    ost_py_step_flow *flow = &step->flows[pass.direction];
    if (ost_py_task_await(&flow->pending) < 0)
        return NULL;
    step->pass = pass;
    step->is_in_pass = true;
    PyObject *output = PyObject_CallFunction(flow->pass, "Nii",
                                             pass.has_input ? take_input(flow) : Py_NewRef(Py_None),
                                             pass.micro_batch, pass.chunk);
    if (output && pass.has_output && ost_py_step_describe(step, output, header) < 0)
        Py_CLEAR(output);
    step->is_in_pass = output == NULL;
    return output;
}

/* Sets `*result` to what the model's last piece has returned last, on its stage. */
static int run_ticks(ost_py_step *step, PyObject **result)
{
    const int64_t count = ost_pipeline_tick_count(&step->pipeline, step->directions);
    for (int64_t number = 0; number < count; number++) {
        const ost_tick tick =
            ost_pipeline_tick(&step->pipeline, step->directions, step->stage, number);
        ost_header header;
        PyObject *output = NULL;
        if (tick.has_pass && !(output = run_pass(step, tick.pass, &header)))
            return -1;
        const int status = ost_py_step_exchange(step, &tick, output, &header);
        if (step->is_adapters && output && !tick.pass.has_output &&
            tick.pass.direction == OST_FORWARD)
            Py_XSETREF(*result, output);
        else
            Py_XDECREF(output);
        if (status < 0)
            return -1;
    }
    for (int direction = 0; direction < OST_DIRECTION_COUNT; direction++)
        if (ost_py_task_await(&step->flows[direction].pending) < 0)
            return -1;
    return 0;
}

static int describe_result(PyObject *result, ost_header_item *item)
{
    ost_tensor tensor;
    if (ost_py_view_peek(result, &tensor) < 0)
        return -1;
    *item = (ost_header_item){
        .is_present = true, .on_device = tensor.device != OST_CPU, .type = tensor.dtype.type};
    return 0;
}

/* On the stages' own group, which OrthogonalStrategy.connect has connected. So the control group
 * needs no NCCL communicator. */
static int broadcast_result(const ost_py_step *step, PyObject *group, PyObject *result)
{
    const int32_t last = ost_ranks_at(&step->control->comm->members, step->pipeline.stages - 1);
    PyObject *root = PyLong_FromLong(ost_ranks_find(&((ost_py_group *)group)->comm->members, last));
    const ost_py_call call = {.method = OST_BROADCAST, .tensor = result, .root = root};
    PyObject *none = root ? ost_py_run(group, &call) : NULL;
    Py_XDECREF(root);
    Py_XDECREF(none);
    return none ? 0 : -1;
}

static PyObject *run_step(ost_py_step *step, PyObject *group)
{
    PyObject *result = NULL;
    ost_header_item item = {0};
    if (run_ticks(step, &result) < 0 || (result && describe_result(result, &item) < 0) ||
        ost_py_step_end(step, &item) < 0) {
        ost_py_step_abort(step);
        Py_XDECREF(result);
        return NULL;
    }
    if (!item.is_present)
        Py_RETURN_NONE;
    if (!result)
        result = ost_py_step_make_tensor(step, item);
    if (result && broadcast_result(step, group, result) < 0)
        Py_CLEAR(result);
    return result;
}

static PyObject *run(PyObject *self, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames,
                     bool is_adapters)
{
    ost_py_step step;
    if (open_step(&step, self) < 0)
        return NULL;
    step.is_adapters = is_adapters;
    PyObject *group = Py_NewRef(((ost_py_strategy_group *)self)->state.fields[OST_FIELD_GROUP]);
    /* A stage that refuses its arguments begins the step all the same, to tell the others. */
    (void)read_arguments(&step, args, nargs, kwnames);
    PyObject *result = ost_py_step_begin(&step) < 0 ? NULL : run_step(&step, group);
    Py_DECREF(group);
    close_step(&step);
    return result;
}

PyObject *ost_py_pipeline_run(PyObject *self, PyObject *const *args, Py_ssize_t nargs,
                              PyObject *kwnames)
{
    return run(self, args, nargs, kwnames, false);
}

PyObject *ost_py_pipeline_run_for_adapter(PyObject *self, PyObject *const *args, Py_ssize_t nargs,
                                          PyObject *kwnames)
{
    return run(self, args, nargs, kwnames, true);
}

PyObject *ost_py_pipeline_refuse(PyObject *self, PyObject *exception)
{
    if (!PyExceptionInstance_Check(exception))
        return PyErr_Format(PyExc_TypeError, "%s is no exception", Py_TYPE(exception)->tp_name);
    ost_py_step step;
    if (open_step(&step, self) < 0)
        return NULL;
    ost_py_restore_exception(Py_NewRef(exception));
    (void)ost_py_step_begin(&step);
    close_step(&step);
    return NULL;
}
