/* Describes and borrows gradients and parameters through their Python Source objects. */
#include "python/training/entries.h"

#include "base/hash.h"
#include "op/aliasing.h"
#include "python/errors.h"

/* A Source's methods without arguments. The first ones are numbered as the questions are. */
enum { CURRENT = OST_SOURCE_IS_UNTOUCHED + 1, SAMPLE, ZEROS, DESCRIBE, METHODS };

static PyObject *source_of(const ost_py_entries *self, size_t index)
{
    return PyTuple_GET_ITEM(self->sources, (Py_ssize_t)index);
}

static PyObject *call(const ost_py_entries *self, size_t index, unsigned method)
{
    static const char *const NAMES[METHODS] = {"is_frozen",  "is_shared",    "is_missing",
                                               "is_pending", "is_untouched", "current",
                                               "sample",     "zeros",        "describe"};
    static PyObject *interned[METHODS];
    if (!interned[method] && !(interned[method] = PyUnicode_InternFromString(NAMES[method])))
        return NULL;
    /* Another thread may close the object meanwhile. */
    PyObject *source = Py_NewRef(source_of(self, index));
    PyObject *result = PyObject_CallMethodNoArgs(source, interned[method]);
    Py_DECREF(source);
    return result;
}

PyObject *ost_py_entries_label(const ost_py_entries *self, size_t index)
{
    PyObject *name = PyObject_GetAttrString(source_of(self, index), "name");
    PyObject *label = !name ? NULL
                      : PyObject_IsTrue(name)
                          ? PyUnicode_FromFormat("%s[%zu] (%R)", self->name, index, name)
                          : PyUnicode_FromFormat("%s[%zu]", self->name, index);
    Py_XDECREF(name);
    return label;
}

/* Puts the entry's label in front of the pending refusal. Returns -1. */
static int explain(const ost_py_entries *self, size_t index)
{
    const bool is_type = PyErr_ExceptionMatches(PyExc_TypeError);
    if (!self->sources || PyErr_ExceptionMatches(ost_py_BackendError) ||
        !(is_type || PyErr_ExceptionMatches(PyExc_ValueError) ||
          PyErr_ExceptionMatches(PyExc_BufferError) || PyErr_ExceptionMatches(PyExc_RuntimeError)))
        return -1;
    PyObject *refusal = ost_py_take_exception(), *label = ost_py_entries_label(self, index);
    if (label)
        PyErr_Format(is_type ? PyExc_TypeError : PyExc_ValueError, "%U cannot be used: %S", label,
                     refusal);
    Py_XDECREF(label);
    Py_DECREF(refusal);
    return -1;
}

int ost_py_entries_ask(const ost_py_entries *self, size_t index, ost_py_question question)
{
    PyObject *answer = call(self, index, question);
    const int result = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return result < 0 ? explain(self, index) : result;
}

static ost_tensor_meta meta_of(const ost_tensor *tensor)
{
    const size_t bytes = (size_t)tensor->ndim * sizeof *tensor->dims;
    return (ost_tensor_meta){.count = tensor->count,
                             .dtype = tensor->dtype,
                             .shape_hash = ost_hash_bytes((const char *)tensor->dims, bytes)};
}

static ost_status check_memory(const ost_py_entries *self, const ost_tensor *tensor, bool as_output,
                               ost_error *error)
{
    if (tensor->count == 0)
        return OST_OK;
    if (!tensor->contiguous)
        return ost_fail(error, OST_ERR_VALUE, "it is not C-contiguous");
    if (!tensor->data)
        return ost_fail(error, OST_ERR_VALUE, "it has no memory");
    if (as_output && tensor->readonly)
        return ost_fail(error, OST_ERR_VALUE, "it is read-only");
    if (self->device != OST_ANY_DEVICE && tensor->device != self->device)
        return ost_fail(error, OST_ERR_VALUE, "it is on %s, but must be on %s",
                        ost_device_name(tensor->device).text, ost_device_name(self->device).text);
    return OST_OK;
}

static int hold(ost_py_entries *self, size_t index, PyObject *object, bool as_output,
                ost_tensor *tensor)
{
    ost_py_entry *item = &self->items[index];
    if (ost_py_view_borrow(object, NULL, tensor, &item->hold) < 0)
        return -1;
    item->is_held = true;
    item->data = tensor->count ? tensor->data : NULL;
    ost_error error;
    return ost_py_check(check_memory(self, tensor, as_output, &error), &error);
}

static int fill_meta(ost_py_entries *self, size_t index, PyObject *sample, bool as_output)
{
    ost_tensor tensor;
    if (hold(self, index, sample, as_output, &tensor) < 0)
        return -1;
    self->metas[index] = meta_of(&tensor);
    if (tensor.count)
        self->device = tensor.device;
    return 0;
}

/* Leaves a tensor of the entry's shape and type borrowed. */
static int describe(ost_py_entries *self, size_t index, bool as_output)
{
    PyObject *described = call(self, index, DESCRIBE), *sample;
    const char *order;
    Py_ssize_t length;
    int kind;
    int result =
        described && PyArg_ParseTuple(described, "iOy#", &kind, &sample, &order, &length) ? 0 : -1;
    if (result == 0 && kind == OST_ENTRY_NONE)
        self->metas[index].dtype = ost_dtype_of(OST_FLOAT32);
    else if (result == 0)
        result = fill_meta(self, index, sample, as_output);
    if (result == 0) {
        self->items[index].kind = (ost_py_entry_kind)kind;
        self->metas[index].order_hash = ost_hash_bytes(order, (size_t)length);
        if (kind == OST_ENTRY_FROZEN)
            self->metas[index].count = 0;
    }
    Py_XDECREF(described);
    return result < 0 ? explain(self, index) : 0;
}

int ost_py_entries_unfreeze(ost_py_entries *self, size_t index)
{
    PyObject *none = PyObject_CallMethod(source_of(self, index), "unfreeze", NULL);
    Py_XDECREF(none);
    const int result = none ? describe(self, index, false) : -1;
    ost_py_entries_release(self, index);
    return result;
}

int ost_py_entries_refuse_aliasing(const ost_py_entries *self, const char *advice)
{
    ost_op *ops = PyMem_Calloc(self->count, sizeof *ops);
    const ost_op **list = PyMem_Calloc(self->count, sizeof(ost_op *));
    ost_error error;
    ost_status status = ops && list ? OST_OK : ost_fail_memory(&error);
    for (size_t i = 0; status == OST_OK && i < self->count; i++) {
        char *data = self->items[i].data;
        ops[i] = (ost_op){.kind = OST_RECV,
                          .dtype = self->metas[i].dtype,
                          .recv = {.data = data, .count = data ? self->metas[i].count : 0}};
        list[i] = &ops[i];
    }
    if (status == OST_OK &&
        (status = ost_aliasing_check(list, self->count, &error)) == OST_ERR_VALUE)
        ost_error_set(&error, status, "two entries of %s share memory; %s", self->name, advice);
    PyMem_Free(ops);
    PyMem_Free(list);
    return ost_py_check(status, &error);
}

/* Takes over the reference to `sources`, which may be NULL after a failure. */
static int init(ost_py_entries *self, const char *name, PyObject *sources, bool as_outputs)
{
    *self = (ost_py_entries){.name = name, .sources = sources, .device = OST_ANY_DEVICE};
    if (!sources)
        return -1;
    const size_t count = (size_t)PyTuple_GET_SIZE(sources);
    self->metas = PyMem_Calloc(count, sizeof *self->metas);
    self->items = PyMem_Calloc(count, sizeof *self->items);
    if (!self->metas || !self->items) {
        PyErr_NoMemory();
        return -1;
    }
    self->count = count;
    for (size_t i = 0; i < count; i++)
        if (describe(self, i, as_outputs) < 0)
            return -1;
    const int result = ost_py_entries_refuse_aliasing(self, "list a tied weight once");
    ost_py_entries_release_all(self);
    return result;
}

int ost_py_entries_of_gradients(ost_py_entries *self, PyObject *grads, const ost_py_entries *params)
{
    PyObject *sources = ost_py_call_helper("orthostrat._interop.parameters", "gradients", "(OO)",
                                           grads, params ? params->sources : Py_None);
    return init(self, "grads", sources, false);
}

int ost_py_entries_of_parameters(ost_py_entries *self, PyObject *params)
{
    return init(self, "params",
                ost_py_call_helper("orthostrat._interop.parameters", "parameters", "(O)", params),
                true);
}

void ost_py_entries_free(ost_py_entries *self)
{
    ost_py_entries_release_all(self);
    self->count = 0;
    PyMem_Free(self->metas);
    PyMem_Free(self->items);
    self->metas = NULL;
    self->items = NULL;
    Py_CLEAR(self->sources);
}

static int borrow(ost_py_entries *self, size_t index, PyObject *object, bool as_output)
{
    ost_tensor tensor;
    if (hold(self, index, object, as_output, &tensor) < 0)
        return -1;
    const ost_tensor_meta now = meta_of(&tensor), *then = &self->metas[index];
    if (now.shape_hash == then->shape_hash && ost_dtype_equal(now.dtype, then->dtype))
        return ost_py_view_pin(&self->items[index].hold);
    PyErr_Format(PyExc_ValueError,
                 "it is now %s of %s, but had another shape or type when it was listed, with %zu "
                 "elements of %s",
                 ost_shape_name(ost_tensor_shape(&tensor)).text, ost_dtype_name(now.dtype).text,
                 then->count, ost_dtype_name(then->dtype).text);
    return -1;
}

int ost_py_entries_borrow(ost_py_entries *self, size_t index, bool as_output)
{
    ost_py_entry *item = &self->items[index];
    if (item->is_held || item->kind == OST_ENTRY_NONE || item->kind == OST_ENTRY_FROZEN)
        return 0;
    PyObject *object = self->count_as_missing ? Py_NewRef(Py_None) : call(self, index, CURRENT);
    item->is_missing = object == Py_None;
    if (item->is_missing && as_output)
        Py_SETREF(object, call(self, index, ZEROS));
    const int result = !object             ? -1
                       : object == Py_None ? 0
                                           : borrow(self, index, object, as_output);
    Py_XDECREF(object);
    if (result == 0)
        return 0;
    ost_py_entries_release(self, index);
    return explain(self, index);
}

int ost_py_entries_commit_zeros(ost_py_entries *self, size_t index, bool is_used)
{
    PyObject *none =
        PyObject_CallMethod(source_of(self, index), "settle", "O", is_used ? Py_True : Py_False);
    Py_XDECREF(none);
    return none ? 0 : explain(self, index);
}

void ost_py_entries_release(ost_py_entries *self, size_t index)
{
    ost_py_entry *item = &self->items[index];
    const bool was_held = item->is_held;
    item->is_held = false;
    item->data = NULL;
    if (was_held)
        ost_py_view_release(&item->hold);
}

void ost_py_entries_release_all(ost_py_entries *self)
{
    for (size_t i = 0; i < self->count; i++)
        ost_py_entries_release(self, i);
}

static int stream_of_sample(const ost_py_entries *self, size_t index, void **stream)
{
    PyObject *sample = call(self, index, SAMPLE);
    ost_tensor tensor;
    ost_py_hold sample_hold;
    int named = !sample ? -1 : sample == Py_None ? 0 : 1;
    if (named > 0 && (named = ost_py_view_borrow(sample, NULL, &tensor, &sample_hold)) == 0) {
        named = ost_py_view_stream(&sample_hold, self->device, stream);
        ost_py_view_release(&sample_hold);
    }
    Py_XDECREF(sample);
    return named < 0 ? explain(self, index) : named;
}

int ost_py_entries_stream(const ost_py_entries *self, size_t index, void **stream)
{
    const ost_py_entry *item = &self->items[index];
    if (self->device < 0 || self->metas[index].count == 0)
        return 0;
    return item->is_held ? ost_py_view_stream(&item->hold, self->device, stream)
                         : stream_of_sample(self, index, stream);
}

uint64_t ost_py_entries_hash(const ost_py_entries *self, uint64_t hash)
{
    for (const ost_tensor_meta *meta = self->metas; meta < self->metas + self->count; meta++) {
        hash = ost_hash_add(ost_hash_add(hash, meta->count), meta->dtype.type);
        hash = ost_hash_add(ost_hash_add(hash, meta->shape_hash), meta->order_hash);
    }
    return hash;
}
