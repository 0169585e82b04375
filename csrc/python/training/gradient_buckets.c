/* How a GradientSync lays out its buckets. */
#include "python/training/gradient_sync.h"

#include "python/context/fusion.h"
#include "python/errors.h"
#include "training/buckets.h"

/* From these sizes on, a gradient's own call costs less than copying it into a buffer and back. */
enum { ALONE_ON_HOST = 64 << 10, ALONE_ON_DEVICE = 16 << 20 };

static int read_lists(PyObject *indices, PyObject *percentages, int64_t *numbers, double *shares)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(indices); i++)
        numbers[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(indices, i));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(percentages); i++)
        shares[i] = PyFloat_AsDouble(PyTuple_GET_ITEM(percentages, i));
    return PyErr_Occurred() ? -1 : 0;
}

int ost_py_gradient_sync_read_fusion(ost_py_gradient_sync *self, PyObject *group)
{
    PyObject *indices, *percentages;
    Py_ssize_t cap;
    if (!(self->fusion = ost_py_context_fusion(self->base.context, group)) ||
        !PyArg_ParseTuple(self->fusion, "O!O!n", &PyTuple_Type, &indices, &PyTuple_Type,
                          &percentages, &cap))
        return -1;
    self->is_fused = ost_py_reducer_is_set(&self->base, OST_SETTING_ENABLE_FUSION)
                         ? ost_py_reducer_setting(&self->base, OST_SETTING_ENABLE_FUSION) != 0
                         : PyTuple_GET_SIZE(indices) || PyTuple_GET_SIZE(percentages) || cap;
    return 0;
}

/* Gradients that already have a bucket count as empty. */
static int assign_buckets(const ost_py_gradient_sync *self, ost_buckets *assignment)
{
    PyObject *indices = PyTuple_GET_ITEM(self->fusion, 0);
    PyObject *percentages = PyTuple_GET_ITEM(self->fusion, 1);
    const ost_py_entries *grads = &self->base.grads;
    ost_fusion fusion = {.enabled = self->is_fused,
                         .index_count = (size_t)PyTuple_GET_SIZE(indices),
                         .percentage_count = (size_t)PyTuple_GET_SIZE(percentages),
                         .cap = PyLong_AsSize_t(PyTuple_GET_ITEM(self->fusion, 2))};
    int64_t *numbers = PyMem_New(int64_t, fusion.index_count);
    double *shares = PyMem_New(double, fusion.percentage_count);
    ost_tensor_meta *metas = PyMem_New(ost_tensor_meta, grads->count);
    fusion.indices = numbers;
    fusion.percentages = shares;
    ost_error error;
    int result = -1;
    if (!numbers || !shares || !metas) {
        PyErr_NoMemory();
    } else if (read_lists(indices, percentages, numbers, shares) == 0) {
        for (size_t i = 0; i < grads->count; i++) {
            metas[i] = grads->metas[i];
            metas[i].count *= self->gradients[i].is_new;
        }
        result = ost_py_check(ost_buckets_assign(assignment, metas, grads->count, &fusion, &error),
                              &error);
    }
    PyMem_Free(numbers);
    PyMem_Free(shares);
    PyMem_Free(metas);
    return result;
}

static int check_types(const ost_py_reducer *base)
{
    for (size_t i = 0; i < base->grads.count; i++) {
        const ost_tensor_meta *meta = &base->grads.metas[i];
        if (base->grads.items[i].kind == OST_ENTRY_NONE) {
            PyErr_Format(PyExc_TypeError,
                         "grads[%zu] is None; list the parameter, whose .grad may be None", i);
            return -1;
        }
        ost_error error;
        ost_status status =
            meta->count ? ost_dtype_check_reduction(meta->dtype, OST_AVG, &error) : OST_OK;
        if (status == OST_OK && meta->count && base->divisor > 1 &&
            !ost_type_is_float(meta->dtype.type))
            status = ost_fail(&error, OST_ERR_VALUE, "loss_repeats cannot divide %s",
                              ost_dtype_name(meta->dtype).text);
        if (status != OST_OK) {
            ost_error_prepend(&error, "grads[%zu] cannot be used: ", i);
            return ost_py_check(status, &error);
        }
    }
    return 0;
}

/* The CPU backends add 16-bit floats in float32 anyway, so there only a division needs float32. */
static ost_type transfer_type(const ost_py_reducer *base, ost_type type)
{
    const bool gains = base->device != OST_CPU || base->divisor > 1;
    return base->in_float32 && gains && ost_type_is_half(type) ? OST_FLOAT32 : type;
}

/* Shared memory only saves copies, so a host that grants none is no reason to fail. */
static ost_py_buffer *make_buffer(const ost_py_reducer *base, ost_type type, size_t count)
{
    if (base->device == OST_CPU && base->group->comm->members.size > 1) {
        ost_py_buffer *shared = ost_py_buffer_new_shared(type, count);
        if (shared)
            return shared;
        PyErr_Clear();
    }
    return ost_py_reducer_new_buffer(base, type, count);
}

static int lay_out(ost_py_gradient_sync *self, ost_py_bucket *bucket)
{
    const ost_tensor_meta *metas = self->base.grads.metas;
    const ost_type type = metas[bucket->indices[0]].dtype.type;
    const ost_type sent_as = transfer_type(&self->base, type);
    const size_t alone = self->base.device == OST_CPU ? ALONE_ON_HOST : ALONE_ON_DEVICE;
    size_t small = 0, packed = 0;
    FOR_EACH_GRADIENT (index, bucket)
        small += metas[*index].count > 0 && ost_tensor_meta_bytes(&metas[*index]) < alone;
    FOR_EACH_GRADIENT (index, bucket) {
        const ost_tensor_meta *meta = &metas[*index];
        ost_py_gradient *gradient = &self->gradients[*index];
        gradient->is_packed =
            meta->count > 0 &&
            (sent_as != type || (small > 1 && ost_tensor_meta_bytes(meta) < alone));
        gradient->offset = packed;
        packed += gradient->is_packed ? meta->count : 0;
    }
    if (packed == 0 && self->base.divisor == 1)
        return 0;
    if (ost_py_prepare_conversions(self->base.device) < 0)
        return -1;
    return packed && !(bucket->buffer = make_buffer(&self->base, sent_as, packed)) ? -1 : 0;
}

void ost_py_bucket_free(ost_py_bucket *bucket)
{
    PyMem_Free(bucket->indices);
    bucket->indices = NULL;
    bucket->count = 0;
    Py_CLEAR(bucket->task);
    Py_CLEAR(bucket->buffer);
}

/* Fills `bucket` with the new gradients of the assignment's bucket `number`. There may be none. */
static int fill(ost_py_gradient_sync *self, ost_py_bucket *bucket, const ost_buckets *assignment,
                size_t number)
{
    const size_t first = assignment->starts[number], end = assignment->starts[number + 1];
    *bucket = (ost_py_bucket){.indices = PyMem_New(size_t, end - first)};
    if (!bucket->indices) {
        PyErr_NoMemory();
        return -1;
    }
    for (const size_t *index = assignment->indices + first; index < assignment->indices + end;
         index++)
        if (self->gradients[*index].is_new)
            bucket->indices[bucket->count++] = *index;
    return bucket->count ? lay_out(self, bucket) : 0;
}

static int append(ost_py_gradient_sync *self, const ost_buckets *assignment)
{
    ost_py_bucket *grown =
        PyMem_Realloc(self->buckets, (self->bucket_count + assignment->count) * sizeof *grown);
    if (!grown) {
        PyErr_NoMemory();
        return -1;
    }
    self->buckets = grown;
    size_t end = self->bucket_count;
    int result = 0;
    /* Backward passes finish the last gradients first. */
    for (size_t number = assignment->count; result == 0 && number-- > 0;) {
        result = fill(self, &grown[end], assignment, number);
        if (grown[end].count)
            end++;
        else
            ost_py_bucket_free(&grown[end]);
    }
    while (result < 0 && end > self->bucket_count)
        ost_py_bucket_free(&grown[--end]);
    for (; self->bucket_count < end; self->bucket_count++)
        FOR_EACH_GRADIENT (index, &grown[self->bucket_count]) {
            self->gradients[*index].bucket = self->bucket_count;
            self->gradients[*index].is_new = false;
        }
    return result;
}

int ost_py_gradient_sync_add_buckets(ost_py_gradient_sync *self)
{
    ost_buckets assignment = {0};
    const bool failed = check_types(&self->base) < 0 || assign_buckets(self, &assignment) < 0 ||
                        append(self, &assignment) < 0;
    ost_buckets_free(&assignment);
    if (failed)
        return -1;
    uint64_t hash = ost_py_entries_hash(&self->base.grads, 0);
    for (size_t i = 0; i < self->base.grads.count; i++)
        hash = ost_hash_add(hash, self->gradients[i].bucket);
    ost_py_reducer_add_digest(&self->base, hash);
    return 0;
}

int ost_py_gradient_sync_register_buckets(ost_py_gradient_sync *self)
{
    ost_py_range *ranges = PyMem_New(ost_py_range, self->bucket_count);
    if (!ranges) {
        PyErr_NoMemory();
        return -1;
    }
    size_t count = 0;
    for (size_t i = self->registered; i < self->bucket_count; i++)
        if (self->buckets[i].buffer)
            ranges[count++] = ost_py_range_of(self->buckets[i].buffer);
    const int result =
        count ? ost_py_register(self->base.group, self->base.device, ranges, count) : 0;
    PyMem_Free(ranges);
    if (result >= 0)
        self->registered = self->bucket_count;
    return result < 0 ? -1 : 0;
}

static void leave_bucket(ost_py_gradient_sync *self, size_t leaving)
{
    ost_py_bucket *bucket = &self->buckets[self->gradients[leaving].bucket];
    size_t kept = 0;
    FOR_EACH_GRADIENT (index, bucket)
        if (*index != leaving)
            bucket->indices[kept++] = *index;
    bucket->count = kept;
}

int ost_py_gradient_sync_follow_unfrozen(ost_py_gradient_sync *self)
{
    ost_py_entries *grads = &self->base.grads;
    bool has_new = false;
    for (size_t i = 0; i < grads->count; i++) {
        ost_py_gradient *gradient = &self->gradients[i];
        if (grads->items[i].kind == OST_ENTRY_FROZEN && !gradient->is_new) {
            const int is_frozen = ost_py_entries_ask(grads, i, OST_SOURCE_IS_FROZEN);
            if (is_frozen < 0)
                return -1;
            gradient->is_new = !is_frozen;
        }
        has_new |= gradient->is_new;
    }
    if (!has_new)
        return 0;
    if (ost_py_reducer_check_members(&self->base, true) < 0)
        return -1;
    for (size_t i = 0; i < grads->count; i++) {
        if (!self->gradients[i].is_new)
            continue;
        leave_bucket(self, i);
        if (ost_py_entries_unfreeze(grads, i) < 0)
            return -1;
    }
    Py_CLEAR(self->statistics);
    return ost_py_gradient_sync_add_buckets(self);
}
