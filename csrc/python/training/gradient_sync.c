/* The GradientSync type: its constructor, attributes and table of methods. */
#include "python/training/gradient_sync.h"

static int build(ost_py_gradient_sync *self, const ost_py_reducer_arguments *given)
{
    ost_py_reducer *base = &self->base;
    if (ost_py_reducer_init(base, "GradientSync", given, NULL) < 0 ||
        ost_py_reducer_set_device(base, base->grads.device) < 0)
        return -1;
    const size_t count = base->grads.count;
    self->gradients = PyMem_Calloc(count, sizeof *self->gradients);
    self->conversions = PyMem_Calloc(count, sizeof *self->conversions);
    if (!self->gradients || !self->conversions) {
        PyErr_NoMemory();
        return -1;
    }
    bool has_parameters = false;
    for (size_t i = 0; i < count; i++) {
        self->gradients[i].is_new = true;
        has_parameters |= base->grads.items[i].kind != OST_ENTRY_TENSOR;
    }
    if (ost_py_gradient_sync_read_fusion(self, given->group) < 0 ||
        ost_py_gradient_sync_add_buckets(self) < 0 ||
        (has_parameters && ost_py_usage_init(&base->usage, base->group, base->device, count) < 0))
        return -1;
    ost_py_gradient_sync_begin_step(self);
    return ost_py_reducer_open(base, given->group, NULL);
}

static PyObject *new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *names[] = {"grads", "group", "context", "op", "loss_repeats", NULL};
    ost_py_reducer_arguments given = {0};
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OO|O$OO:GradientSync", names, &given.grads,
                                     &given.group, &given.context, &given.op, &given.loss_repeats))
        return NULL;
    PyObject *self = type->tp_alloc(type, 0);
    if (self && build((ost_py_gradient_sync *)self, &given) < 0)
        Py_CLEAR(self);
    return self;
}

static int traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(((ost_py_gradient_sync *)self)->statistics);
    return ost_py_reducer_traverse(&((ost_py_gradient_sync *)self)->base, visit, arg);
}

/* A task that is dropped keeps its tensor alive by itself. */
static int clear(PyObject *object)
{
    ost_py_gradient_sync *self = (ost_py_gradient_sync *)object;
    self->base.closed = true;
    for (size_t i = 0; self->gradients && i < self->base.grads.count; i++)
        Py_CLEAR(self->gradients[i].task);
    for (size_t number = 0; number < self->bucket_count; number++) {
        Py_CLEAR(self->buckets[number].task);
        Py_CLEAR(self->buckets[number].buffer);
    }
    Py_CLEAR(self->fusion);
    Py_CLEAR(self->statistics);
    Py_CLEAR(self->modified);
    Py_CLEAR(self->unreduced);
    ost_py_replicas_clear(&self->replicas);
    ost_py_reducer_clear(&self->base);
    return 0;
}

static void dealloc(PyObject *object)
{
    ost_py_gradient_sync *self = (ost_py_gradient_sync *)object;
    PyObject_GC_UnTrack(object);
    clear(object);
    for (size_t number = 0; number < self->bucket_count; number++)
        ost_py_bucket_free(&self->buckets[number]);
    PyMem_Free(self->gradients);
    PyMem_Free(self->buckets);
    PyMem_Free(self->conversions);
    PyTypeObject *type = Py_TYPE(object);
    type->tp_free(object);
    Py_DECREF(type);
}

static PyObject *close_sync(PyObject *object, PyObject *Py_UNUSED(none))
{
    ost_py_reducer *base = &((ost_py_gradient_sync *)object)->base;
    if (base->closed)
        Py_RETURN_NONE;
    if (ost_py_reducer_enter(base, "close") < 0)
        return NULL;
    const int result = ost_py_reducer_close_group(base->group);
    base->busy = false;
    if (result < 0)
        return NULL;
    clear(object);
    ost_py_buffers_finish_frees();
    Py_RETURN_NONE;
}

static PyObject *copy_buffers(PyObject *object, PyObject *args)
{
    ost_py_gradient_sync *self = (ost_py_gradient_sync *)object;
    ost_py_reducer *base = &self->base;
    PyObject *buffers;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &buffers) ||
        ost_py_reducer_enter(base, "finish") < 0)
        return NULL;
    /* If the members' parameters differ, that mismatch must be the first error that they see. */
    const bool copies =
        ost_py_reducer_has_peers(base) && !ost_py_consistency_has_failed(&base->consistency);
    const int result = copies ? ost_py_replicas_copy(&self->replicas, buffers, base->group,
                                                     base->device, base->name)
                              : 0;
    base->busy = false;
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *list_indices(const ost_py_bucket *bucket)
{
    PyObject *members = PyList_New((Py_ssize_t)bucket->count);
    for (size_t i = 0; members && i < bucket->count; i++) {
        PyObject *index = PyLong_FromSize_t(bucket->indices[i]);
        if (!index || PyList_SetItem(members, (Py_ssize_t)i, index) < 0)
            Py_CLEAR(members);
    }
    return members;
}

static PyObject *get_buckets(PyObject *object, void *Py_UNUSED(closure))
{
    const ost_py_gradient_sync *self = (ost_py_gradient_sync *)object;
    PyObject *buckets = PyList_New(0);
    for (size_t number = self->bucket_count; buckets && number-- > 0;) {
        if (self->buckets[number].count == 0)
            continue;
        PyObject *members = list_indices(&self->buckets[number]);
        if (!members || PyList_Append(buckets, members) < 0)
            Py_CLEAR(buckets);
        Py_XDECREF(members);
    }
    return buckets;
}

static PyMethodDef methods[] = {
    {"ready", ost_py_gradient_sync_ready, METH_O,
     "ready($self, i, /)\n--\n\n"
     "Say that gradient i is finished. Its bucket is reduced once all its gradients are ready\n"
     "and every later bucket has started."},
    {"finish", OST_PY_METHOD(ost_py_gradient_sync_finish), METH_FASTCALL | METH_KEYWORDS,
     "finish($self, /, *, force=False)\n--\n\n"
     "End a backward pass. Returns whether the gradients are now reduced, as opposed to left\n"
     "to accumulate. force reduces what is pending now, and restarts the count of steps."},
    {"_checksum", ost_py_reducer_checksum, METH_O | METH_STATIC, NULL},
    {"_copy_buffers", copy_buffers, METH_VARARGS, NULL},
    {"close", close_sync, METH_NOARGS,
     "close($self, /)\n--\n\nFree its channel and its buffers. Members call it at the same point."},
    {0},
};

static PyGetSetDef attributes[] = {
    {"_factor", ost_py_reducer_get_factor, NULL, NULL, NULL},
    {"_peers", ost_py_reducer_get_peers, NULL, NULL, NULL},
    {"buckets", get_buckets, NULL, "The indices in each bucket. The last bucket is reduced first.",
     NULL},
    {0},
};

int ost_py_add_gradient_sync(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_doc,
         "GradientSync(grads, group, context=None, *, op=None, loss_repeats=1)\n--\n\n"
         "Reduces gradients in place, bucket by bucket, while backward is still running.\n"
         "An entry of grads may be a parameter, whose .grad is read in each step."},
        {Py_tp_new, new},
        {Py_tp_traverse, traverse},
        {Py_tp_clear, clear},
        {Py_tp_dealloc, dealloc},
        {Py_tp_methods, methods},
        {Py_tp_getset, attributes},
        {0, NULL}};
    PyType_Spec spec = {.name = "orthostrat.GradientSync",
                        .basicsize = sizeof(ost_py_gradient_sync),
                        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE |
                                 Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                        .slots = slots};
    return ost_py_add_type(module, &spec, NULL) ? 0 : -1;
}
