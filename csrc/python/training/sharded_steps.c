/* The steps of ShardedParameters: reducing gradients into the shards, and gathering parameters from
 * them. */
#include "python/training/sharded.h"

#include "python/collectives/entry.h"

/* A range of the flattened model, and where it lies in one of our buffers. */
typedef struct {
    size_t begin, length;
    char *data;
    ost_type type;
} window;

typedef enum { FROM_TENSORS, INTO_TENSORS } direction;

/* Lists the conversions between a window and the borrowed tensors, and returns the end of the
 * list. */
static ost_conversion *list_conversions(ost_py_sharded *self, const ost_py_entries *tensors,
                                        window flat, direction way, ost_conversion *conversion)
{
    const size_t count = ost_flat_segments(&self->flat, flat.begin, flat.length, self->segments);
    const size_t size = ost_dtype_of(flat.type).size;
    size_t filled = 0;
    for (const ost_flat_piece *each = self->segments; each < self->segments + count; each++) {
        const ost_dtype dtype = tensors->metas[each->index].dtype;
        char *tensor = tensors->items[each->index].data, *place = flat.data + each->offset * size;
        char *elements = tensor ? tensor + each->start * dtype.size : NULL;
        const size_t length = each->stop - each->start;
        *conversion++ = way == INTO_TENSORS
                            ? (ost_conversion){elements, place, length, dtype.type, flat.type}
                            : (ost_conversion){place, elements, length, flat.type, dtype.type};
        filled += length;
    }
    if (way == FROM_TENSORS && filled < flat.length)
        *conversion++ = (ost_conversion){flat.data + filled * size, NULL, flat.length - filled,
                                         flat.type, flat.type};
    return conversion;
}

static int run_conversions(const ost_py_sharded *self, const ost_conversion *conversions,
                           size_t count, int32_t divisor)
{
    return ost_py_convert(self->base.device, conversions, count, divisor, self->staging->stream);
}

/* Copies between the staging buffer and `length` elements of every shard, from `offset` on. */
static int copy_round(ost_py_sharded *self, const ost_py_entries *tensors, direction way,
                      ost_type type, size_t offset, size_t length)
{
    ost_conversion *end = self->conversions;
    for (size_t shard = 0; shard < (size_t)self->shards; shard++) {
        const window flat = {shard * self->flat.shard + offset, length,
                             ost_py_buffer_at(self->staging, type, shard * length), type};
        end = list_conversions(self, tensors, flat, way, end);
    }
    return run_conversions(self, self->conversions, (size_t)(end - self->conversions), 1);
}

static int run(PyObject *group, ost_kind method, PyObject *out, PyObject *tensor, PyObject *op)
{
    PyObject *none =
        ost_py_run(group, &(ost_py_call){.method = method, .tensor = tensor, .out = out, .op = op});
    Py_XDECREF(none);
    return none ? 0 : -1;
}

static int reduce_round(ost_py_sharded *self, size_t offset, size_t length)
{
    const ost_type sent_as = self->reduced_as, type = self->grad_shard->type;
    const size_t own = (size_t)self->own * length;
    PyObject *whole = ost_py_buffer_view(self->staging, sent_as, 0, (size_t)self->shards * length);
    PyObject *part = !whole            ? NULL
                     : sent_as == type ? ost_py_buffer_view(self->grad_shard, type, offset, length)
                                       : ost_py_buffer_view(self->staging, sent_as, own, length);
    int result =
        part ? copy_round(self, &self->base.grads, FROM_TENSORS, sent_as, offset, length) : -1;
    if (result == 0)
        result = run(self->shard_group, OST_REDUCE_SCATTER, part, whole, self->base.op);
    if (result == 0 && self->replica_group)
        result = run(self->replica_group, OST_ALL_REDUCE, NULL, part, self->base.op);
    if (result == 0 && (sent_as != type || self->base.divisor > 1)) {
        const ost_conversion last = {ost_py_buffer_at(self->grad_shard, type, offset),
                                     ((ost_py_buffer *)part)->data, length, type, sent_as};
        result = run_conversions(self, &last, 1, self->base.divisor);
    }
    Py_XDECREF(whole);
    Py_XDECREF(part);
    return result;
}

static int gather_round(ost_py_sharded *self, size_t offset, size_t length)
{
    const ost_type sent_as = self->gathered_as, type = self->param_shard->type;
    const size_t own = (size_t)self->own * length;
    const ost_conversion first = {ost_py_buffer_at(self->staging, sent_as, own),
                                  ost_py_buffer_at(self->param_shard, type, offset), length,
                                  sent_as, type};
    PyObject *whole = ost_py_buffer_view(self->staging, sent_as, 0, (size_t)self->shards * length);
    PyObject *part = whole ? ost_py_buffer_view(self->staging, sent_as, own, length) : NULL;
    const bool failed = !part || run_conversions(self, &first, 1, 1) < 0 ||
                        run(self->shard_group, OST_ALL_GATHER, whole, part, NULL) < 0 ||
                        copy_round(self, &self->params, INTO_TENSORS, sent_as, offset, length) < 0;
    Py_XDECREF(whole);
    Py_XDECREF(part);
    return failed ? -1 : 0;
}

static int register_staging(ost_py_sharded *self)
{
    const ost_py_range range = ost_py_range_of(self->staging);
    if (self->base.registers && !self->is_registered && self->shards > 1 &&
        ost_py_register((ost_py_group *)self->shard_group, self->base.device, &range, 1) < 0)
        return -1;
    self->is_registered = true;
    return 0;
}

static int in_rounds(ost_py_sharded *self, int (*round)(ost_py_sharded *, size_t, size_t))
{
    if (ost_py_reducer_check_members(&self->base, true) < 0 || register_staging(self) < 0)
        return -1;
    for (size_t offset = 0; offset < self->flat.shard; offset += self->round) {
        const size_t left = self->flat.shard - offset;
        if (round(self, offset, left < self->round ? left : self->round) < 0)
            return -1;
    }
    return 0;
}

/* Borrows parameters, and has our buffers follow their framework's current stream. */
static int begin(ost_py_sharded *self, size_t first, size_t stop)
{
    void *stream = NULL;
    int named = 0;
    for (size_t i = first; named >= 0 && i < stop; i++) {
        if (ost_py_entries_borrow(&self->params, i, true) < 0)
            return -1;
        named = named ? named : ost_py_entries_stream(&self->params, i, &stream);
    }
    return named < 0 || ost_py_buffer_use_on(self->staging, stream) < 0 ||
                   ost_py_buffer_use_on(self->param_shard, stream) < 0 ||
                   ost_py_buffer_use_on(self->known, stream) < 0 ||
                   ost_py_buffer_use_on(self->grad_shard, stream) < 0
               ? -1
               : 0;
}

static int leave(ost_py_sharded *self, int result)
{
    ost_py_entries_release_all(&self->params);
    ost_py_entries_release_all(&self->base.grads);
    self->base.busy = false;
    return result;
}

static int perform(ost_py_sharded *self, const char *method, int (*step)(ost_py_sharded *))
{
    if (ost_py_reducer_enter(&self->base, method) < 0)
        return -1;
    return leave(self, begin(self, 0, self->params.count) < 0 ? -1 : step(self));
}

int ost_py_sharded_update_piece(ost_py_sharded *self, size_t index)
{
    const ost_flat_piece held = ost_py_sharded_segment(self, index);
    if (self->base.busy || held.start == held.stop)
        return 0;
    self->base.busy = true;
    return leave(self, begin(self, index, index + 1) < 0
                           ? -1
                           : ost_py_sharded_take_changes(self, index, self->in_a_step));
}

static int take_changes(ost_py_sharded *self, bool in_a_step)
{
    for (size_t i = 0; i < self->params.count; i++)
        if (ost_py_sharded_take_changes(self, i, in_a_step) < 0)
            return -1;
    return 0;
}

/* The shards cannot grow. A gradient may also be left from before the parameter was frozen. */
static int require_frozen(const ost_py_entries *grads, size_t index)
{
    const int is_frozen = ost_py_entries_ask(grads, index, OST_SOURCE_IS_FROZEN);
    if (is_frozen)
        return is_frozen < 0 ? -1 : 0;
    const int is_missing = ost_py_entries_ask(grads, index, OST_SOURCE_IS_MISSING);
    if (is_missing == 0)
        PyErr_Format(PyExc_ValueError,
                     "grads[%zu] has a gradient now, but was frozen when it was listed, so no "
                     "shard holds it; make a new object after unfreezing",
                     index);
    return is_missing > 0 ? 0 : -1;
}

static bool has_only_none(const ost_py_entries *grads)
{
    for (size_t i = 0; i < grads->count; i++)
        if (grads->items[i].kind != OST_ENTRY_NONE)
            return false;
    return true;
}

/* None stands for zeros, and so counts as used, unless a member has nothing else. */
static int borrow_gradients(ost_py_reducer *base)
{
    ost_py_entries *grads = &base->grads;
    const bool has_none = has_only_none(grads);
    for (size_t i = 0; i < grads->count; i++) {
        if ((grads->items[i].kind == OST_ENTRY_FROZEN ? require_frozen(grads, i)
                                                      : ost_py_entries_borrow(grads, i, false)) < 0)
            return -1;
        base->usage.here[i] = !has_none && !grads->items[i].is_missing;
    }
    return 0;
}

static int refuse_no_gradients(const ost_py_reducer *base)
{
    const ost_py_usage *usage = &base->usage;
    if (!has_only_none(&base->grads) || !usage->is_known ||
        memchr(usage->anywhere, 1, usage->count))
        return 0;
    PyErr_SetString(PyExc_ValueError,
                    "reduce: every entry of grads is None, as a .grad is before the first backward "
                    "pass, so there is nothing to reduce; list the parameters as grads");
    return -1;
}

/* The shards would mix weights that differ, so the first step compares them. */
static int exchange_usage(ost_py_sharded *self)
{
    ost_py_reducer *base = &self->base;
    if (ost_py_reducer_compare_weights(base, &self->params) < 0 ||
        ost_py_reducer_check_members(base, true) < 0 || take_changes(self, true) < 0 ||
        ost_py_usage_post(&base->usage, base->group, self->staging->stream) < 0 ||
        ost_py_usage_await(&base->usage) < 0)
        return -1;
    base->usage.is_posted = false;
    return refuse_no_gradients(base);
}

/* Returns 1, which tells the caller that the gradients were reduced. */
static int reduce_borrowed(ost_py_sharded *self)
{
    if (in_rounds(self, reduce_round) < 0)
        return -1;
    self->in_a_step = true;
    self->grad_shard->was_accessed = ost_py_buffer_is_exported(self->grad_shard);
    return 1;
}

static int reduce(ost_py_sharded *self)
{
    return borrow_gradients(&self->base) < 0 || exchange_usage(self) < 0 ? -1
                                                                         : reduce_borrowed(self);
}

/* Returns 0, with grad_shard and `unused` as they were, if no member has anything pending. */
static int reduce_if_pending(ost_py_sharded *self)
{
    ost_py_usage *usage = &self->base.usage;
    const int has_pending = ost_py_reducer_has_pending(&self->base);
    if (has_pending < 0 || borrow_gradients(&self->base) < 0)
        return -1;
    if (!has_pending)
        memset(usage->here, 0, usage->count);
    PyObject *last =
        PyBytes_FromStringAndSize((const char *)usage->anywhere, (Py_ssize_t)usage->count);
    const int result = !last || exchange_usage(self) < 0           ? -1
                       : ost_py_reducer_is_all_unused(&self->base) ? 0
                                                                   : reduce_borrowed(self);
    if (result == 0)
        memcpy(usage->anywhere, PyBytes_AS_STRING(last), usage->count);
    Py_XDECREF(last);
    return result;
}

static int require_update(const ost_py_sharded *self)
{
    const bool is_padding =
        (size_t)self->own * self->flat.shard >= self->flat.starts[self->flat.count];
    if (!self->in_a_step || self->grad_shard->was_accessed || is_padding)
        return 0;
    PyErr_SetString(
        PyExc_RuntimeError,
        "gather: nothing has read grad_shard since reduce(), so the parameters were not "
        "updated. An optimizer's zero_grad() drops its view of grad_shard; keep the "
        "view, or use orthostrat.torch.ShardedOptimizer");
    return -1;
}

static int gather_update(ost_py_sharded *self)
{
    if (in_rounds(self, gather_round) < 0)
        return -1;
    self->in_a_step = false;
    return ost_py_sharded_mark_synced(self);
}

static int gather(ost_py_sharded *self)
{
    return require_update(self) < 0 || take_changes(self, self->in_a_step) < 0
               ? -1
               : gather_update(self);
}

static int refresh(ost_py_sharded *self)
{
    const window own = {(size_t)self->own * self->flat.shard, self->flat.shard,
                        self->param_shard->data, self->param_shard->type};
    const ost_conversion *last =
        list_conversions(self, &self->params, own, FROM_TENSORS, self->conversions);
    return run_conversions(self, self->conversions, (size_t)(last - self->conversions), 1) < 0
               ? -1
               : ost_py_sharded_mark_synced(self);
}

static int start(ost_py_sharded *self)
{
    const ost_py_buffer *shard = self->grad_shard;
    const ost_conversion zeros = {shard->data, NULL, self->flat.shard, shard->type, shard->type};
    return run_conversions(self, &zeros, 1, 1) < 0 ? -1 : refresh(self);
}

int ost_py_sharded_start(ost_py_sharded *self)
{
    return perform(self, "ShardedParameters", start);
}

PyObject *ost_py_sharded_reduce(PyObject *object, PyObject *const *args, Py_ssize_t nargs,
                                PyObject *kwnames)
{
    static ost_py_signature signature = {.function = "reduce", .names = {"force"}};
    ost_py_sharded *self = (ost_py_sharded *)object;
    const int force = ost_py_reducer_read_force(&signature, args, nargs, kwnames);
    if (force < 0)
        return NULL;
    const bool is_due = force || ost_py_reducer_is_due(&self->base);
    const int reduced =
        is_due
            ? perform(self, "reduce", force && self->base.steps == 0 ? reduce_if_pending : reduce)
            : ost_py_reducer_require_open(&self->base, "reduce");
    if (reduced < 0)
        return NULL;
    self->base.steps = is_due ? 0 : self->base.steps + 1;
    return PyBool_FromLong(reduced);
}

/* For an optimizer, each of whose steps uses the gradients as they are. */
PyObject *ost_py_sharded_reduce_now(PyObject *self, PyObject *Py_UNUSED(none))
{
    return perform((ost_py_sharded *)self, "reduce", reduce) < 0 ? NULL : Py_NewRef(Py_None);
}

PyObject *ost_py_sharded_gather(PyObject *self, PyObject *Py_UNUSED(none))
{
    return perform((ost_py_sharded *)self, "gather", gather) < 0 ? NULL : Py_NewRef(Py_None);
}

/* For an optimizer that knows the weights to be as they were when it reduced. */
PyObject *ost_py_sharded_gather_update(PyObject *self, PyObject *Py_UNUSED(none))
{
    return perform((ost_py_sharded *)self, "step", gather_update) < 0 ? NULL : Py_NewRef(Py_None);
}

PyObject *ost_py_sharded_refresh(PyObject *self, PyObject *Py_UNUSED(none))
{
    return perform((ost_py_sharded *)self, "refresh", refresh) < 0 ? NULL : Py_NewRef(Py_None);
}

/* For an optimizer that has loaded param_shard. Wherever the shard does not round to the model's
 * weights, the weights win, whether they are loaded before or after. */
PyObject *ost_py_sharded_prefer_weights(PyObject *self, PyObject *Py_UNUSED(none))
{
    return perform((ost_py_sharded *)self, "load_state_dict", ost_py_sharded_mark_synced) < 0
               ? NULL
               : Py_NewRef(Py_None);
}
