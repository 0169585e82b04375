/* A tick's transfers: one batch of headers, for which the CPU waits, and then one of tensors. */
#include "python/strategy/pipeline_step.h"

#include "comm/route.h"
#include "python/collectives/entry.h"
#include "python/collectives/task.h"
#include "python/errors.h"
#include "python/gil.h"
#include "python/strategy/pipeline_links.h"
#include "python/tensor/copy.h"
#include "python/tensor/view.h"

/* The use of one link in a tick. */
typedef struct {
    ost_py_step_link *link;
    ost_direction direction;
    bool sends;
    PyObject *carrier; /* the tensor that the header travels in */
    PyObject *value;   /* what the pass has returned, or what a later one will get */
} transfer;

int ost_py_carries_cpu_tensors(ost_py_group *group)
{
    ost_comm *comm = ost_py_group_comm(group, OST_CONNECT);
    if (!comm)
        return -1;
    const ost_backend *backend = comm->job->bootstrap.inter_node_backend;
    if (!backend || !backend->objects_only)
        return 1;
    ost_error error;
    ost_comm_retain(comm);
    ost_py_waiter waiter = ost_py_waiter_begin();
    const ost_status status = ost_route_await(comm, group->timeout, &waiter.base, &backend, &error);
    ost_py_waiter_end(&waiter);
    ost_comm_release(comm);
    return ost_py_check(status, &error) < 0 ? -1 : !backend->objects_only;
}

static Py_ssize_t count_items(PyObject *value)
{
    return PyTuple_Check(value) ? PyTuple_GET_SIZE(value) : 1;
}

static PyObject *item_at(PyObject *value, Py_ssize_t index)
{
    return PyTuple_Check(value) ? PyTuple_GET_ITEM(value, index) : value;
}

static int describe_item(const char *pass, PyObject *item, ost_header *header)
{
    ost_tensor tensor;
    if (item != Py_None && ost_py_view_peek(item, &tensor) < 0) {
        if (PyErr_ExceptionMatches(PyExc_TypeError)) {
            PyObject *refusal = ost_py_take_exception();
            PyErr_Format(PyExc_TypeError,
                         "%s must return a tensor, None or a flat tuple of those, but %S", pass,
                         refusal);
            Py_DECREF(refusal);
        }
        return -1;
    }
    ost_error error;
    const ost_status status = ost_header_add(header, item == Py_None ? NULL : &tensor, &error);
    if (status != OST_OK)
        ost_error_prepend(&error, "%s returned a tensor that ", pass);
    return ost_py_check(status, &error);
}

int ost_py_step_describe(const ost_py_step *step, PyObject *output, ost_header *header)
{
    ost_header_init(header, PyTuple_Check(output));
    for (Py_ssize_t i = 0; i < count_items(output); i++)
        if (describe_item(ost_direction_name(step->pass.direction), item_at(output, i), header) < 0)
            return -1;
    return 0;
}

static const char *place_name(bool on_device)
{
    return on_device ? "a GPU" : "the CPU";
}

/* A CPU tensor and a CUDA tensor would wait for each other on different backends. */
static int check_made(PyObject *made, ost_header_item item)
{
    ost_tensor tensor;
    if (ost_py_view_peek(made, &tensor) < 0)
        return -1;
    const bool on_device = tensor.device != OST_CPU;
    if (tensor.dtype.type == item.type && ost_shape_equal(ost_tensor_shape(&tensor), item.shape) &&
        (on_device == item.on_device || tensor.count == 0))
        return 0;
    PyErr_Format(PyExc_ValueError,
                 "empty made %s of shape %s on %s, but the neighbour sends %s of shape %s from %s",
                 ost_dtype_name(tensor.dtype).text, ost_shape_name(ost_tensor_shape(&tensor)).text,
                 place_name(on_device), ost_dtype_name(ost_dtype_of(item.type)).text,
                 ost_shape_name(item.shape).text, place_name(item.on_device));
    return -1;
}

static PyObject *call_empty(const ost_py_step *step, ost_header_item item)
{
    PyObject *shape = PyTuple_New(item.shape.ndim);
    for (int32_t i = 0; shape && i < item.shape.ndim; i++) {
        PyObject *extent = PyLong_FromLongLong(item.shape.dims[i]);
        PyTuple_SET_ITEM(shape, i, extent);
        if (!extent)
            Py_CLEAR(shape);
    }
    return PyObject_CallFunction(step->empty, step->is_adapters ? "NsO" : "Ns", shape,
                                 ost_dtype_name(ost_dtype_of(item.type)).text,
                                 item.on_device ? Py_True : Py_False);
}

PyObject *ost_py_step_make_tensor(const ost_py_step *step, ost_header_item item)
{
    PyObject *made = call_empty(step, item);
    if (made && check_made(made, item) < 0)
        Py_CLEAR(made);
    return made;
}

static PyObject *make_item(const ost_py_step *step, const ost_header *header, size_t *at)
{
    const ost_header_item item = ost_header_read(header, at);
    return item.is_present ? ost_py_step_make_tensor(step, item) : Py_NewRef(Py_None);
}

static PyObject *make_value(const ost_py_step *step, const ost_header *header)
{
    size_t at = 0;
    if (!header->is_tuple)
        return make_item(step, header, &at);
    PyObject *items = PyTuple_New(header->count);
    for (uint32_t i = 0; items && i < header->count; i++) {
        PyObject *item = make_item(step, header, &at);
        PyTuple_SET_ITEM(items, i, item);
        if (!item)
            Py_CLEAR(items);
    }
    return items;
}

/* Copies `from` into the carrier or, if that is NULL, the carrier into `to`. On a GPU it waits for
 * the carrier's stream. */
static int copy_header(PyObject *carrier, const ost_header *from, ost_header *to)
{
    ost_tensor tensor;
    ost_py_hold hold;
    if (ost_py_view_borrow(carrier, NULL, &tensor, &hold) < 0)
        return -1;
    void *stream = NULL;
    int result = tensor.device == OST_CPU ? 0 : ost_py_view_stream(&hold, tensor.device, &stream);
    if (result >= 0 && (!tensor.contiguous || tensor.count != sizeof(ost_header))) {
        PyErr_SetString(PyExc_ValueError, "empty must make contiguous tensors of the given shape");
        result = -1;
    }
    if (result >= 0)
        result = from ? ost_py_upload(tensor.device, tensor.data, from, sizeof *from, stream)
                      : ost_py_download(tensor.device, to, tensor.data, sizeof *to, stream);
    ost_py_view_release(&hold);
    if (result > 0)
        PyErr_SetString(PyExc_ValueError,
                        "a CUDA graph cannot capture a pipeline whose shapes travel on the GPU; "
                        "give the job MPI or torch's Gloo");
    return result == 0 ? 0 : -1;
}

static PyObject *make_carrier(const ost_py_step *step, ost_py_step_link *link)
{
    if (!link->is_routed) {
        const int on_host = ost_py_carries_cpu_tensors(link->group);
        if (on_host < 0)
            return NULL;
        link->header_on_device = !on_host;
        link->is_routed = true;
    }
    static const int64_t BYTES = sizeof(ost_header);
    if (!link->header_on_device)
        return PyByteArray_FromStringAndSize(NULL, BYTES);
    /* If `empty` makes CPU tensors, the send says what the job lacks. */
    return call_empty(
        step, (ost_header_item){.on_device = true, .type = OST_UINT8, .shape = {1, &BYTES}});
}

static ost_py_p2p_op op_for(const transfer *each, PyObject *tensor)
{
    return (ost_py_p2p_op){.group = (PyObject *)each->link->group,
                           .tensor = tensor,
                           .peer = each->link->peer,
                           .sends = each->sends};
}

static int trade_headers(ost_py_step *step, transfer *transfers, size_t count,
                         const ost_header *header)
{
    ost_py_p2p_op ops[OST_LINK_COUNT];
    for (size_t i = 0; i < count; i++) {
        transfer *each = &transfers[i];
        if (!(each->carrier = make_carrier(step, each->link)) ||
            (each->sends && copy_header(each->carrier, header, NULL) < 0))
            return -1;
        ops[i] = op_for(each, each->carrier);
    }
    Py_XSETREF(step->headers, ost_py_run_p2p(ops, count, Py_False, NULL));
    /* Unlike a wait in the driver, this one ends at Ctrl-C and raises the transfer's failure. */
    PyObject *done = step->headers ? PyObject_CallMethod(step->headers, "synchronize", NULL) : NULL;
    Py_XDECREF(done);
    return done ? 0 : -1;
}

static int prepare_receive(ost_py_step *step, transfer *each)
{
    ost_header header;
    if (copy_header(each->carrier, NULL, &header) < 0)
        return -1;
    if (!ost_header_is_valid(&header)) {
        PyErr_Format(ost_py_BackendError,
                     "run received a message that is not the neighbouring stage's next %s; make no "
                     "other transfer on the PPGroup during a step",
                     each->direction == OST_FORWARD ? "output" : "gradient");
        return -1;
    }
    each->value = make_value(step, &header);
    return each->value ? PyList_Append(step->flows[each->direction].arrived, each->value) : -1;
}

/* Lists the tensors that have elements, and returns their number. An empty CUDA tensor may name no
 * device. */
static Py_ssize_t list_ops(const transfer *transfers, size_t count, ost_py_p2p_op *ops)
{
    Py_ssize_t listed = 0;
    for (const transfer *each = transfers; each < transfers + count; each++) {
        for (Py_ssize_t i = 0; i < count_items(each->value); i++) {
            PyObject *item = item_at(each->value, i);
            if (item == Py_None)
                continue;
            ost_tensor tensor;
            if (ost_py_view_peek(item, &tensor) < 0)
                return -1;
            if (tensor.count > 0)
                ops[listed++] = op_for(each, item);
        }
    }
    return listed;
}

static int post_tensors(ost_py_step *step, const transfer *transfers, size_t count)
{
    size_t most = 0;
    for (size_t i = 0; i < count; i++) {
        if (ost_py_task_await(&step->flows[transfers[i].direction].pending) < 0)
            return -1;
        most += (size_t)count_items(transfers[i].value);
    }
    ost_py_p2p_op *ops = PyMem_Calloc(most, sizeof *ops);
    if (!ops) {
        PyErr_NoMemory();
        return -1;
    }
    const Py_ssize_t listed = list_ops(transfers, count, ops);
    PyObject *task = listed < 0 ? NULL : ost_py_run_p2p(ops, (size_t)listed, Py_False, NULL);
    PyMem_Free(ops);
    for (size_t i = 0; task && i < count; i++)
        Py_XSETREF(step->flows[transfers[i].direction].pending, Py_NewRef(task));
    Py_XDECREF(task);
    return task ? 0 : -1;
}

int ost_py_step_exchange(ost_py_step *step, const ost_tick *tick, PyObject *output,
                         const ost_header *header)
{
    transfer transfers[OST_LINK_COUNT];
    size_t count = 0;
    for (int link = 0; link < OST_LINK_COUNT; link++) {
        const ost_py_link_role *role = &ost_py_link_roles[link];
        const ost_direction direction = ost_py_link_direction(role);
        if (role->sends ? tick->sends[direction] : tick->receives[direction])
            transfers[count++] = (transfer){.link = &step->links[link],
                                            .direction = direction,
                                            .sends = role->sends,
                                            .value = role->sends ? Py_NewRef(output) : NULL};
    }
    if (count == 0)
        return 0;
    int result = trade_headers(step, transfers, count, header);
    for (size_t i = 0; result == 0 && i < count; i++)
        result = transfers[i].sends ? 0 : prepare_receive(step, &transfers[i]);
    if (result == 0)
        result = post_tensors(step, transfers, count);
    for (size_t i = 0; i < count; i++) {
        Py_XDECREF(transfers[i].carrier);
        Py_XDECREF(transfers[i].value);
    }
    return result;
}
