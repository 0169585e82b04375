/* ShardedParameters: the type, and how it cuts a model into shards. */
#include "python/training/sharded.h"

#include "python/errors.h"

/* Bytes per round: on the CPU few enough to stay in the cache, on a GPU enough to fill the
 * interconnect. */
enum { ROUND_ON_HOST = 4 << 20, ROUND_ON_DEVICE = 64 << 20, FEWEST_FROM_A_SHARD = 16 << 10 };

static ost_status check_pair(const ost_py_sharded *self, size_t i, ost_error *error)
{
    const ost_tensor_meta *param = &self->params.metas[i], *grad = &self->base.grads.metas[i];
    if (param->shape_hash != grad->shape_hash)
        return ost_fail(
            error, OST_ERR_VALUE,
            "params[%zu] and grads[%zu] differ in shape; they have %zu and %zu elements", i, i,
            param->count, grad->count);
    if (param->order_hash != grad->order_hash)
        return ost_fail(error, OST_ERR_VALUE,
                        "params[%zu] and grads[%zu] differ in memory layout; list the parameter as "
                        "its own gradient",
                        i, i);
    const ost_tensor_meta *odd = ost_type_is_float(param->dtype.type) ? grad : param;
    if (param->count && !ost_type_is_float(odd->dtype.type))
        return ost_fail(error, OST_ERR_VALUE, "%s[%zu] is %s, but only floats can be sharded",
                        odd == param ? "params" : "grads", i, ost_dtype_name(odd->dtype).text);
    return OST_OK;
}

static ost_status pair_up(ost_py_sharded *self, ost_error *error)
{
    ost_py_entries *params = &self->params, *grads = &self->base.grads;
    if (params->count != grads->count)
        return ost_fail(error, OST_ERR_VALUE, "params has %zu entries, but grads has %zu",
                        params->count, grads->count);
    if (grads->device != OST_ANY_DEVICE && grads->device != params->device)
        return ost_fail(error, OST_ERR_VALUE, "params are on %s, but grads on %s",
                        ost_device_name(params->device).text, ost_device_name(grads->device).text);
    for (size_t i = 0; i < params->count; i++) {
        if (grads->items[i].kind == OST_ENTRY_NONE)
            grads->metas[i] = params->metas[i];
        if (grads->items[i].kind != OST_ENTRY_FROZEN) {
            OST_TRY(check_pair(self, i, error));
            continue;
        }
        params->metas[i].count = 0;
        params->items[i].kind = OST_ENTRY_NONE;
    }
    return OST_OK;
}

static int make_groups(ost_py_sharded *self)
{
    const ost_comm *comm = self->base.group->comm;
    const int32_t size = comm->members.size, position = comm->position;
    const ost_py_reducer *base = &self->base;
    const bool is_set = ost_py_reducer_is_set(base, OST_SETTING_ENABLE_PARALLEL_OPTIMIZER);
    const bool enabled = ost_py_reducer_setting(base, OST_SETTING_ENABLE_PARALLEL_OPTIMIZER);
    const bool integrated = ost_py_reducer_setting(base, OST_SETTING_INTEGRATED_SAVE);
    int64_t shards = ost_py_reducer_setting(base, OST_SETTING_SHARD_SIZE);
    shards = is_set && !enabled ? 1 : shards < 0 ? size : shards;
    if (shards == 0 || size % shards) {
        PyErr_Format(ost_py_StrategyError,
                     "optimizer_weight_shard_size is %lld, but must divide the group's %d members, "
                     "or be -1 for all",
                     (long long)shards, size);
        return -1;
    }
    self->saves_integrated = integrated;
    self->shards = (int32_t)shards;
    self->own = position % self->shards;
    ost_py_reducer_add_digest(&self->base, (uint64_t)(2 * shards + integrated));
    self->shard_group = ost_py_reducer_subgroup(&self->base, position - self->own, 1, self->shards);
    if (self->shard_group && self->shards < size)
        self->replica_group =
            ost_py_reducer_subgroup(&self->base, self->own, self->shards, size / self->shards);
    return PyErr_Occurred() ? -1 : 0;
}

static ost_type widened(const ost_py_sharded *self, ost_type type)
{
    return self->base.in_float32 && ost_type_is_half(type) ? OST_FLOAT32 : type;
}

static int make_buffers(ost_py_sharded *self)
{
    const size_t count = self->params.count, shards = (size_t)self->shards;
    const int32_t device = self->base.device;
    ost_error error;
    if (ost_py_check(ost_flat_init(&self->flat, self->params.metas, count, self->shards, &error),
                     &error) < 0)
        return -1;
    self->gathered_as = ost_flat_common_type(self->params.metas, count);
    self->reduced_as = widened(self, ost_flat_common_type(self->base.grads.metas, count));
    const ost_type kept_as = widened(self, self->gathered_as);
    const ost_type staged_as =
        ost_dtype_of(self->reduced_as).size > ost_dtype_of(self->gathered_as).size
            ? self->reduced_as
            : self->gathered_as;
    const size_t bytes = device == OST_CPU ? ROUND_ON_HOST : ROUND_ON_DEVICE;
    const size_t fitting = bytes / ost_dtype_of(staged_as).size / shards;
    /* A multiple of this keeps each shard's part of a round aligned. */
    self->round =
        (fitting / FEWEST_FROM_A_SHARD + (fitting < FEWEST_FROM_A_SHARD)) * FEWEST_FROM_A_SHARD;
    self->round = self->round < self->flat.shard ? self->round : self->flat.shard;
    self->segments = PyMem_Calloc(count, sizeof *self->segments);
    self->conversions = PyMem_Calloc(count + 2 * shards, sizeof *self->conversions);
    if (!self->segments || !self->conversions) {
        PyErr_NoMemory();
        return -1;
    }
    return ost_py_prepare_conversions(device) == 0 && ost_py_sharded_prepare_merges(self) == 0 &&
                   ost_py_usage_init(&self->base.usage, self->base.group, device, count) == 0 &&
                   (self->known = ost_py_buffer_new(device, self->gathered_as, self->flat.shard)) &&
                   (self->staging =
                        ost_py_reducer_new_buffer(&self->base, staged_as, self->round * shards)) &&
                   (self->param_shard = ost_py_buffer_new(device, kept_as, self->flat.shard)) &&
                   (self->grad_shard = ost_py_buffer_new(device, kept_as, self->flat.shard))
               ? 0
               : -1;
}

static int build(ost_py_sharded *self, PyObject *params, const ost_py_reducer_arguments *given)
{
    ost_py_reducer *base = &self->base;
    ost_error error;
    if (ost_py_entries_of_parameters(&self->params, params) < 0 ||
        ost_py_reducer_init(base, "ShardedParameters", given, &self->params) < 0 ||
        ost_py_check(pair_up(self, &error), &error) < 0 ||
        ost_py_reducer_set_device(base, self->params.device) < 0 || make_groups(self) < 0 ||
        make_buffers(self) < 0)
        return -1;
    ost_py_reducer_add_digest(
        base, ost_py_entries_hash(&self->params, ost_py_entries_hash(&base->grads, 0)));
    return ost_py_reducer_open(base, given->group, &self->params) < 0 ? -1
                                                                      : ost_py_sharded_start(self);
}

static PyObject *new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *names[] = {"params", "grads", "group", "context", "op", "loss_repeats", NULL};
    PyObject *params;
    ost_py_reducer_arguments given = {0};
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOO|O$OO:ShardedParameters", names, &params,
                                     &given.grads, &given.group, &given.context, &given.op,
                                     &given.loss_repeats))
        return NULL;
    PyObject *self = type->tp_alloc(type, 0);
    if (self && build((ost_py_sharded *)self, params, &given) < 0)
        Py_CLEAR(self);
    return self;
}

static int traverse(PyObject *object, visitproc visit, void *arg)
{
    const ost_py_sharded *self = (ost_py_sharded *)object;
    Py_VISIT(Py_TYPE(object));
    Py_VISIT(self->params.sources);
    return ost_py_reducer_traverse(&self->base, visit, arg);
}

static int clear(PyObject *object)
{
    ost_py_sharded *self = (ost_py_sharded *)object;
    ost_py_reducer_clear(&self->base);
    ost_py_entries_free(&self->params);
    Py_CLEAR(self->shard_group);
    Py_CLEAR(self->replica_group);
    Py_CLEAR(self->param_shard);
    Py_CLEAR(self->grad_shard);
    Py_CLEAR(self->known);
    Py_CLEAR(self->staging);
    return 0;
}

static void dealloc(PyObject *object)
{
    ost_py_sharded *self = (ost_py_sharded *)object;
    PyObject_GC_UnTrack(object);
    clear(object);
    ost_flat_free(&self->flat);
    PyMem_Free(self->segments);
    PyMem_Free(self->conversions);
    PyTypeObject *type = Py_TYPE(object);
    type->tp_free(object);
    Py_DECREF(type);
}

static PyObject *close_sharded(PyObject *object, PyObject *Py_UNUSED(none))
{
    ost_py_sharded *self = (ost_py_sharded *)object;
    if (self->base.closed)
        Py_RETURN_NONE;
    if (ost_py_reducer_enter(&self->base, "close") < 0)
        return NULL;
    const bool failed = ost_py_reducer_close_group((ost_py_group *)self->replica_group) < 0 ||
                        ost_py_reducer_close_group((ost_py_group *)self->shard_group) < 0 ||
                        ost_py_reducer_close_group(self->base.group) < 0;
    self->base.busy = false;
    if (failed)
        return NULL;
    clear(object);
    ost_py_buffers_finish_frees();
    Py_RETURN_NONE;
}

/* Sets `*data` to where the buffer lies. */
static int check_shard_sized(const ost_py_sharded *self, PyObject *buffer, const char **data)
{
    ost_tensor tensor;
    if (ost_py_view_peek(buffer, &tensor) < 0)
        return -1;
    *data = tensor.data;
    if (tensor.ndim == 1 && tensor.count == self->flat.shard)
        return 0;
    PyErr_Format(PyExc_ValueError, "buffer has the shape %s, but a shard's is (%zu,)",
                 ost_shape_name(ost_tensor_shape(&tensor)).text, self->flat.shard);
    return -1;
}

static PyObject *part(PyObject *object, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    enum { BUFFER, INDEX, PLACEMENT, LAYOUT };
    static ost_py_signature signature = {.function = "part",
                                         .names = {"buffer", "index", "placement", "layout"},
                                         .required = 2,
                                         .positional = 4};
    ost_py_sharded *self = (ost_py_sharded *)object;
    PyObject *given[OST_PY_MAX_PARAMETERS];
    const char *data;
    int64_t index;
    if (ost_py_parse(&signature, args, nargs, kwnames, given) < 0 ||
        ost_py_integer(given[INDEX], "index", &index) < 0 ||
        check_shard_sized(self, given[BUFFER], &data) < 0 ||
        ost_py_reducer_require_open(&self->base, "part") < 0)
        return NULL;
    if (index < 0 || (size_t)index >= self->params.count)
        return PyErr_Format(PyExc_ValueError,
                            "index is %S, but there are %zu parameters, numbered from 0",
                            given[INDEX], self->params.count);
    if (self->params.items[index].kind == OST_ENTRY_NONE)
        return PyErr_Format(PyExc_ValueError, "params[%S] is frozen, so no shard holds any of it",
                            given[INDEX]);
    if (data == self->param_shard->data && ost_py_sharded_update_piece(self, (size_t)index) < 0)
        return NULL;
    const ost_flat_piece held = ost_py_sharded_segment(self, (size_t)index);
    return ost_py_call_helper(
        "orthostrat._checkpoint.entries", "entry_of_shard", "(O(nnn)OOOO)", given[BUFFER],
        (Py_ssize_t)held.offset, (Py_ssize_t)held.start, (Py_ssize_t)held.stop,
        PyTuple_GET_ITEM(self->params.sources, index), self->saves_integrated ? Py_True : Py_False,
        given[PLACEMENT] ? given[PLACEMENT] : Py_None, given[LAYOUT] ? given[LAYOUT] : Py_None);
}

static PyObject *get_segments(PyObject *object, void *Py_UNUSED(closure))
{
    const ost_py_sharded *self = (ost_py_sharded *)object;
    PyObject *segments = PyList_New(0);
    for (size_t i = 0; segments && i < self->flat.count; i++) {
        const ost_flat_piece held = ost_py_sharded_segment(self, i);
        if (held.start == held.stop)
            continue;
        PyObject *row = Py_BuildValue("(nnnn)", (Py_ssize_t)i, (Py_ssize_t)held.start,
                                      (Py_ssize_t)held.stop, (Py_ssize_t)held.offset);
        if (!row || PyList_Append(segments, row) < 0)
            Py_CLEAR(segments);
        Py_XDECREF(row);
    }
    return segments;
}

static PyObject *get_unused(PyObject *object, void *Py_UNUSED(closure))
{
    const ost_py_sharded *self = (ost_py_sharded *)object;
    const ost_py_usage *usage = &self->base.usage;
    if (ost_py_reducer_require_open(&self->base, "unused") < 0 ||
        (!usage->is_known && ost_py_usage_refuse("unused") < 0))
        return NULL;
    PyObject *unused = PyList_New(0);
    bool needs_gradients = false;
    for (size_t i = 0; unused && i < usage->count; i++) {
        const ost_flat_piece held = ost_py_sharded_segment(self, i);
        needs_gradients |= usage->anywhere[i] && held.stop > held.start;
        PyObject *index = usage->anywhere[i] ? NULL : PyLong_FromSize_t(i);
        if (!usage->anywhere[i] && (!index || PyList_Append(unused, index) < 0))
            Py_CLEAR(unused);
        Py_XDECREF(index);
    }
    /* An optimizer that skips these may have no cause to look at grad_shard. */
    self->grad_shard->was_accessed |= !needs_gradients;
    return unused;
}

static PyObject *get_field(PyObject *object, void *offset)
{
    if (ost_py_reducer_require_open(&((ost_py_sharded *)object)->base, "an attribute") < 0)
        return NULL;
    return Py_NewRef(*(PyObject **)((char *)object + (size_t)offset));
}

#define FIELD(name, doc) {#name, get_field, NULL, doc, (void *)offsetof(ost_py_sharded, name)}

static PyGetSetDef attributes[] = {
    FIELD(param_shard,
          "A copy of this rank's part of the parameters, for the optimizer to update."),
    FIELD(grad_shard, "This rank's part of the reduced gradients."),
    FIELD(shard_group, "The Group whose members hold one shard each."),
    {"segments", get_segments, NULL,
     "(index, start, stop, offset): which elements of which parameter the shard holds, and where.",
     NULL},
    {"unused", get_unused, NULL,
     "The indices of the parameters that had no gradient on any member in the last reduction.",
     NULL},
    {"_factor", ost_py_reducer_get_factor, NULL, NULL, NULL},
    {"_peers", ost_py_reducer_get_peers, NULL, NULL, NULL},
    {"_channel", get_field, NULL, NULL, (void *)offsetof(ost_py_sharded, base.group)},
    {0},
};

static PyMethodDef methods[] = {
    {"reduce", OST_PY_METHOD(ost_py_sharded_reduce), METH_FASTCALL | METH_KEYWORDS,
     "reduce($self, /, *, force=False)\n--\n\n"
     "End a backward pass. Returns whether grad_shard now holds the reduced gradients, as\n"
     "opposed to their being left to accumulate. force reduces what is pending now, and restarts\n"
     "the count of accumulation steps."},
    {"gather", ost_py_sharded_gather, METH_NOARGS,
     "gather($self, /)\n--\n\n"
     "Overwrite the parameters with every member's param_shard. Weights that the program has\n"
     "changed since the last gather are copied into the shards first."},
    {"refresh", ost_py_sharded_refresh, METH_NOARGS,
     "refresh($self, /)\n--\n\nCopy param_shard from the parameters now. It sends nothing."},
    {"_checksum", ost_py_reducer_checksum, METH_O | METH_STATIC, NULL},
    {"_reduce_now", ost_py_sharded_reduce_now, METH_NOARGS, NULL},
    {"_gather_update", ost_py_sharded_gather_update, METH_NOARGS, NULL},
    {"_prefer_weights", ost_py_sharded_prefer_weights, METH_NOARGS, NULL},
    {"part", OST_PY_METHOD(part), METH_FASTCALL | METH_KEYWORDS,
     "part($self, /, buffer, index, placement=None, layout=None)\n--\n\n"
     "The checkpoint entry for parameter index's piece of a buffer that is cut as the shards are.\n"
     "placement and layout are the parameter's own; by default it is replicated."},
    {"close", close_sharded, METH_NOARGS,
     "close($self, /)\n--\n\nFree its channels and its buffers. Members call it at the same "
     "point."},
    {0},
};

int ost_py_add_sharded(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_doc,
         "ShardedParameters(params, grads, group, context=None, *, op=None, loss_repeats=1)\n--\n\n"
         "Gives each member a flat shard of the parameters and their gradients to update."},
        {Py_tp_new, new},
        {Py_tp_traverse, traverse},
        {Py_tp_clear, clear},
        {Py_tp_dealloc, dealloc},
        {Py_tp_methods, methods},
        {Py_tp_getset, attributes},
        {0, NULL}};
    PyType_Spec spec = {.name = "orthostrat.ShardedParameters",
                        .basicsize = sizeof(ost_py_sharded),
                        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE |
                                 Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                        .slots = slots};
    return ost_py_add_type(module, &spec, NULL) ? 0 : -1;
}
