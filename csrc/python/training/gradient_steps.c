/* One step of a GradientSync. A call that fails keeps its progress, so after Ctrl-C or a refused
 * gradient, `finish` goes on from there and reduces nothing twice. */
#include "python/training/gradient_sync.h"

#include "comm/failure.h"
#include "device/streams.h"
#include "python/collectives/entry.h"
#include "python/collectives/task.h"
#include "python/errors.h"

void ost_py_gradient_sync_begin_step(ost_py_gradient_sync *self)
{
    for (ost_py_bucket *each = self->buckets; each < self->buckets + self->bucket_count; each++) {
        each->unready = 0;
        FOR_EACH_GRADIENT (index, each) {
            ost_py_gradient *gradient = &self->gradients[*index];
            gradient->is_ready = gradient->has_stream = gradient->was_cleared = false;
            each->unready += self->base.grads.metas[*index].count > 0;
        }
    }
    self->started = self->finished = 0;
    self->has_refused_twice = self->base.usage.is_posted = false;
    self->may_be_empty = self->base.grads.count_as_missing = false;
}

/* The framework's current stream, on which the bucket's buffer is then used. */
static int take_stream(ost_py_gradient_sync *self, const ost_py_bucket *bucket, void **stream)
{
    int named = 0;
    *stream = NULL;
    FOR_EACH_GRADIENT (index, bucket)
        if (named == 0)
            named = ost_py_entries_stream(&self->base.grads, *index, stream);
    return named < 0 ? -1 : bucket->buffer ? ost_py_buffer_use_on(bucket->buffer, *stream) : 0;
}

/* A backward pass may finish a bucket's gradients on several streams. */
static int wait_for_gradient_streams(const ost_py_gradient_sync *self, const ost_py_bucket *bucket,
                                     void *stream)
{
    ost_error error;
    FOR_EACH_GRADIENT (index, bucket) {
        const ost_py_gradient *gradient = &self->gradients[*index];
        if (gradient->has_stream &&
            ost_cuda_order_streams(self->base.device, gradient->stream, stream, &error) != OST_OK)
            return ost_py_check(error.status, &error);
    }
    return 0;
}

/* Lists the conversions that put the bucket's results into its gradients, and returns their
 * number. */
static size_t list_unpacking(ost_py_gradient_sync *self, const ost_py_bucket *bucket,
                             bool only_packed)
{
    const ost_py_buffer *buffer = bucket->buffer;
    size_t count = 0;
    FOR_EACH_GRADIENT (index, bucket) {
        const ost_py_gradient *gradient = &self->gradients[*index];
        const ost_tensor_meta *meta = &self->base.grads.metas[*index];
        char *data = self->base.grads.items[*index].data;
        const ost_type type = meta->dtype.type;
        if (gradient->is_packed)
            self->conversions[count++] =
                (ost_conversion){data, ost_py_buffer_at(buffer, buffer->type, gradient->offset),
                                 meta->count, type, buffer->type};
        else if (!only_packed)
            self->conversions[count++] = (ost_conversion){data, data, meta->count, type, type};
    }
    return count;
}

static int post(const ost_py_gradient_sync *self, PyObject *tensor, PyObject **task)
{
    const ost_py_call call = {
        .method = OST_ALL_REDUCE, .tensor = tensor, .op = self->base.op, .sync_op = Py_False};
    return (*task = ost_py_run((PyObject *)self->base.group, &call)) ? 0 : -1;
}

static int pack_and_post(ost_py_gradient_sync *self, ost_py_bucket *bucket, void *stream)
{
    const size_t count = list_unpacking(self, bucket, true);
    for (ost_conversion *conversion = self->conversions; conversion < self->conversions + count;
         conversion++)
        *conversion = (ost_conversion){(char *)conversion->from, conversion->to, conversion->count,
                                       conversion->from_type, conversion->to_type};
    if (ost_py_convert(self->base.device, self->conversions, count, 1, stream) < 0)
        return -1;
    return post(self, (PyObject *)bucket->buffer, &bucket->task);
}

static int borrow(ost_py_gradient_sync *self, const ost_py_bucket *bucket)
{
    ost_py_entries *grads = &self->base.grads;
    FOR_EACH_GRADIENT (index, bucket) {
        /* After a refusal, the user may have replaced a gradient that was not yet posted. */
        if (!bucket->task && !self->gradients[*index].task)
            ost_py_entries_release(grads, *index);
        if (ost_py_entries_borrow(grads, *index, true) < 0)
            return -1;
    }
    return 0;
}

static int start_bucket(ost_py_gradient_sync *self, ost_py_bucket *bucket)
{
    ost_py_reducer *base = &self->base;
    void *stream;
    /* On the CPU, posting waits for no peer, and the backend compares sizes meanwhile. */
    if ((!base->copies_weights && ost_py_reducer_compare_weights(base, NULL) < 0) ||
        ost_py_reducer_check_members(base, base->device != OST_CPU) < 0 ||
        (base->registers && self->registered < self->bucket_count &&
         ost_py_gradient_sync_register_buckets(self) < 0) ||
        take_stream(self, bucket, &stream) < 0 ||
        wait_for_gradient_streams(self, bucket, stream) < 0 ||
        (bucket->buffer && !bucket->task && pack_and_post(self, bucket, stream) < 0))
        return -1;
    FOR_EACH_GRADIENT (index, bucket) {
        ost_py_gradient *gradient = &self->gradients[*index];
        if (base->grads.items[*index].data && !gradient->is_packed && !gradient->task &&
            post(self, ost_py_entries_tensor(&base->grads, *index), &gradient->task) < 0)
            return -1;
    }
    return 0;
}

/* Reducing in place must wait while the backward pass can read the same memory. */
static int has_shared_gradient(const ost_py_gradient_sync *self, const ost_py_bucket *bucket)
{
    int answer = 0;
    FOR_EACH_GRADIENT (index, bucket)
        if (answer == 0 && self->base.grads.items[*index].kind == OST_ENTRY_PARAMETER)
            answer = ost_py_entries_ask(&self->base.grads, *index, OST_SOURCE_IS_SHARED);
    return answer;
}

/* Other threads may make more buckets ready meanwhile. */
static int start_in_order(ost_py_gradient_sync *self)
{
    for (; self->started < self->bucket_count; self->started++) {
        ost_py_bucket *bucket = &self->buckets[self->started];
        const int waits = bucket->unready > 0 ? 1 : has_shared_gradient(self, bucket);
        if (waits)
            return waits < 0 ? -1 : 0;
        if (borrow(self, bucket) < 0 || start_bucket(self, bucket) < 0)
            return -1;
    }
    return 0;
}

static int finish_bucket(ost_py_gradient_sync *self, ost_py_bucket *bucket)
{
    void *stream;
    if (take_stream(self, bucket, &stream) < 0 || ost_py_task_await(&bucket->task) < 0)
        return -1;
    FOR_EACH_GRADIENT (index, bucket)
        if (ost_py_task_await(&self->gradients[*index].task) < 0)
            return -1;
    const size_t count = list_unpacking(self, bucket, self->base.divisor == 1);
    if (ost_py_convert(self->base.device, self->conversions, count, self->base.divisor, stream) < 0)
        return -1;
    FOR_EACH_GRADIENT (index, bucket)
        ost_py_entries_release(&self->base.grads, *index);
    return 0;
}

static void mark_ready(ost_py_gradient_sync *self, size_t index)
{
    ost_py_gradient *gradient = &self->gradients[index];
    if (!gradient->is_ready && self->base.grads.metas[index].count > 0)
        self->buckets[gradient->bucket].unready--;
    gradient->is_ready = true;
}

/* This must run before anything is packed, since a forked child does not have the buffers. */
static int refuse_forked_child(const ost_py_gradient_sync *self, const char *method)
{
    const ost_py_group *group = self->base.group;
    if (self->base.closed || !ost_job_is_inherited(group->comm->job))
        return 0;
    ost_error error;
    ost_job_fail_stopped(group->comm->job, &error);
    ost_error_prefix_group(group->comm, group->label, method, &error);
    return ost_py_check(error.status, &error);
}

static PyObject *refuse_twice(ost_py_gradient_sync *self, size_t index)
{
    const ost_py_entries *grads = &self->base.grads;
    self->has_refused_twice = true;
    PyObject *message = PyObject_CallMethod(PyTuple_GET_ITEM(grads->sources, (Py_ssize_t)index),
                                            "explain_second_ready", "n", (Py_ssize_t)index);
    if (message)
        PyErr_SetObject(PyExc_ValueError, message);
    Py_XDECREF(message);
    return NULL;
}

/* Records the gradient's stream and whether it is frozen, since both may change before the step
 * ends. */
static int note_ready(ost_py_gradient_sync *self, size_t index)
{
    const ost_py_entries *grads = &self->base.grads;
    void *stream = NULL;
    const bool was_frozen = grads->items[index].kind == OST_ENTRY_FROZEN;
    const int answer = was_frozen ? ost_py_entries_ask(grads, index, OST_SOURCE_IS_FROZEN)
                       : ost_py_reducer_is_due(&self->base)
                           ? ost_py_entries_stream(grads, index, &stream)
                           : 0;
    /* Python code has run, and so may another thread have. */
    if (answer < 0 || ost_py_reducer_require_open(&self->base, "ready") < 0)
        return -1;
    ost_py_gradient *gradient = &self->gradients[index];
    gradient->is_new |= was_frozen && !answer;
    gradient->has_stream = !was_frozen && answer;
    gradient->stream = stream;
    mark_ready(self, index);
    return 0;
}

PyObject *ost_py_gradient_sync_ready(PyObject *object, PyObject *given)
{
    ost_py_gradient_sync *self = (ost_py_gradient_sync *)object;
    ost_py_reducer *base = &self->base;
    int64_t index;
    if (ost_py_integer(given, "i", &index) < 0 || ost_py_reducer_require_open(base, "ready") < 0 ||
        refuse_forked_child(self, "ready") < 0)
        return NULL;
    if (index < 0 || (size_t)index >= base->grads.count)
        return PyErr_Format(PyExc_ValueError, "ready(%S): there are %zu gradients, numbered from 0",
                            given, base->grads.count);
    if (self->gradients[index].is_ready)
        return refuse_twice(self, (size_t)index);
    if (note_ready(self, (size_t)index) < 0)
        return NULL;
    /* On a shared channel, members could start a bucket on either side of the program's call. */
    if (base->busy || !ost_py_reducer_is_due(base) || ost_py_reducer_shares_channel(base) ||
        ost_py_consistency_has_failed(&base->consistency))
        Py_RETURN_NONE;
    base->busy = true;
    const int result = start_in_order(self);
    base->busy = false;
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

static int mark_modified(ost_py_gradient_sync *self, size_t index)
{
    if (!self->modified && !self->has_refused_twice)
        self->modified = ost_py_entries_label(&self->base.grads, index);
    return PyErr_Occurred() ? -1 : 0;
}

/* Clearing a gradient after its bucket has started does no harm if every member does so. */
static int check_untouched(ost_py_gradient_sync *self, size_t index)
{
    const ost_py_entries *grads = &self->base.grads;
    int answer = grads->items[index].kind == OST_ENTRY_PARAMETER
                     ? ost_py_entries_ask(grads, index, OST_SOURCE_IS_UNTOUCHED)
                     : 1;
    if (answer == 0 && (answer = ost_py_entries_ask(grads, index, OST_SOURCE_IS_MISSING)) > 0)
        self->gradients[index].was_cleared = true;
    return answer < 0 ? -1 : answer == 0 ? mark_modified(self, index) : 0;
}

static int check_started(ost_py_gradient_sync *self)
{
    for (size_t number = self->finished; number < self->started; number++)
        FOR_EACH_GRADIENT (index, &self->buckets[number])
            if (check_untouched(self, *index) < 0)
                return -1;
    return 0;
}

static int start_the_rest(ost_py_gradient_sync *self)
{
    for (size_t number = self->started; number < self->bucket_count; number++)
        if (borrow(self, &self->buckets[number]) < 0)
            return -1;
    /* Autograd may give two parameters one gradient's memory. */
    if (ost_py_entries_refuse_aliasing(&self->base.grads, "replace one's .grad with a copy") < 0)
        return -1;
    for (; self->started < self->bucket_count; self->started++)
        if (start_bucket(self, &self->buckets[self->started]) < 0)
            return -1;
    return 0;
}

static int post_usage(ost_py_gradient_sync *self)
{
    ost_py_reducer *base = &self->base;
    const ost_py_entries *grads = &base->grads;
    void *stream = NULL;
    int named = 0;
    bool is_needed = false;
    for (size_t i = 0; named >= 0 && i < base->usage.count; i++) {
        base->usage.here[i] = !grads->items[i].is_missing && !self->gradients[i].was_cleared;
        is_needed |= grads->items[i].kind == OST_ENTRY_PARAMETER;
        named = named ? named : ost_py_entries_stream(grads, i, &stream);
    }
    return named < 0 ? -1 : is_needed ? ost_py_usage_post(&base->usage, base->group, stream) : 0;
}

/* Parameters that were unfrozen go last, whenever a member noticed, so all post in one order. */
static int post_the_rest(ost_py_gradient_sync *self)
{
    if (self->base.usage.is_posted || self->finished > 0)
        return 0;
    for (size_t i = 0; i < self->base.grads.count; i++)
        mark_ready(self, i);
    if (start_the_rest(self) < 0 || ost_py_gradient_sync_follow_unfrozen(self) < 0 ||
        (self->started < self->bucket_count && start_the_rest(self) < 0))
        return -1;
    return post_usage(self);
}

/* Waiting for the last call drives all earlier ones too, which saves a hand-over to the progress
 * thread after each. */
static int await_last_on_host(ost_py_gradient_sync *self)
{
    if (self->base.device != OST_CPU || self->finished == self->bucket_count)
        return 0;
    ost_py_bucket *bucket = &self->buckets[self->bucket_count - 1];
    PyObject **last = &bucket->task;
    FOR_EACH_GRADIENT (index, bucket)
        if (self->gradients[*index].task)
            last = &self->gradients[*index].task;
    return ost_py_task_await(self->base.usage.task ? &self->base.usage.task : last);
}

/* A parameter without a gradient here gets the result only if some member had one. */
static int commit_missing(ost_py_gradient_sync *self)
{
    ost_py_usage *usage = &self->base.usage;
    if (usage->count && ost_py_usage_await(usage) < 0)
        return -1;
    for (size_t i = 0; i < usage->count; i++) {
        const bool is_used = !usage->is_known || usage->anywhere[i];
        if ((self->gradients[i].was_cleared && is_used && mark_modified(self, i) < 0) ||
            (!usage->here[i] && ost_py_entries_commit_zeros(&self->base.grads, i, is_used) < 0))
            return -1;
    }
    return 0;
}

static int copy_statistics(ost_py_gradient_sync *self)
{
    const ost_py_reducer *base = &self->base;
    if (!self->statistics &&
        !(self->statistics = ost_py_call_helper("orthostrat._interop.parameters", "statistics",
                                                "(O)", base->grads.sources)))
        return -1;
    return ost_py_replicas_copy(&self->replicas, self->statistics, base->group, base->device,
                                base->name);
}

static int reduce_the_rest(ost_py_gradient_sync *self)
{
    if ((!self->base.grads.count_as_missing && check_started(self) < 0) ||
        post_the_rest(self) < 0 || ost_py_reducer_check_members(&self->base, true) < 0 ||
        await_last_on_host(self) < 0)
        return -1;
    for (; self->finished < self->bucket_count; self->finished++)
        if (finish_bucket(self, &self->buckets[self->finished]) < 0)
            return -1;
    return commit_missing(self) < 0 ? -1 : copy_statistics(self);
}

static int look_for_pending(ost_py_gradient_sync *self)
{
    self->may_be_empty = true;
    for (size_t i = 0; i < self->base.grads.count; i++)
        if (self->gradients[i].is_ready)
            return 0;
    const int has_pending = ost_py_reducer_has_pending(&self->base);
    self->base.grads.count_as_missing = has_pending == 0;
    return has_pending < 0 ? -1 : 0;
}

static int guard_optimizers(ost_py_gradient_sync *self, bool has_reduced)
{
    if (has_reduced)
        Py_CLEAR(self->unreduced);
    if (has_reduced || self->unreduced || !ost_py_reducer_has_peers(&self->base))
        return 0;
    self->unreduced = ost_py_call_helper("orthostrat._interop.step_guard", "accumulating", "(O)",
                                         self->base.grads.sources);
    return self->unreduced ? 0 : -1;
}

/* These errors are raised after the step has ended, so that the members' calls still match. */
static int refuse_result(ost_py_gradient_sync *self)
{
    if (self->modified) {
        PyErr_Format(PyExc_RuntimeError,
                     "finish: %U was changed while it was being reduced, so the gradients are "
                     "wrong; clip, unscale or clear them only after finish()",
                     self->modified);
        Py_CLEAR(self->modified);
        return -1;
    }
    const ost_py_usage *usage = &self->base.usage;
    return usage->count && !usage->is_known ? ost_py_usage_refuse("finish") : 0;
}

PyObject *ost_py_gradient_sync_finish(PyObject *object, PyObject *const *args, Py_ssize_t nargs,
                                      PyObject *kwnames)
{
    static ost_py_signature signature = {.function = "finish", .names = {"force"}};
    ost_py_gradient_sync *self = (ost_py_gradient_sync *)object;
    ost_py_reducer *base = &self->base;
    const int force = ost_py_reducer_read_force(&signature, args, nargs, kwnames);
    if (force < 0 || refuse_forked_child(self, "finish") < 0 ||
        ost_py_reducer_enter(base, "finish") < 0)
        return NULL;
    const bool reduces = force || ost_py_reducer_is_due(base);
    int result = force && base->steps == 0 ? look_for_pending(self) : 0;
    /* A forced step that is interrupted stays due. */
    base->steps = reduces ? base->accumulation - 1 : base->steps + 1;
    if (reduces && result == 0)
        result = reduce_the_rest(self);
    if (result == 0)
        result = guard_optimizers(self, reduces);
    base->busy = false;
    if (result < 0)
        return NULL;
    base->steps = reduces ? 0 : base->steps;
    const bool was_empty = self->may_be_empty && ost_py_reducer_is_all_unused(base);
    ost_py_gradient_sync_begin_step(self);
    return reduces && refuse_result(self) < 0 ? NULL : PyBool_FromLong(reduces && !was_empty);
}
