/* Reduces the flags that say which parameters have a gradient. */
#include "python/training/unused_parameters.h"

#include "python/collectives/entry.h"
#include "python/collectives/task.h"
#include "python/tensor/copy.h"

int ost_py_usage_init(ost_py_usage *self, const ost_py_group *group, int32_t device, size_t count)
{
    *self = (ost_py_usage){.count = count, .here = PyMem_Calloc(3, count), .is_known = true};
    if (!self->here) {
        PyErr_NoMemory();
        return -1;
    }
    self->anywhere = self->here + count;
    self->before = self->anywhere + count;
    memset(self->here, 1, 3 * count);
    if (group->comm->members.size == 1)
        return 0;
    if (!(self->flags = ost_py_buffer_new(device, OST_UINT8, count)))
        return -1;
    /* Reducing by maximum keeps these ones, so a member with every gradient never writes them
     * again. */
    return ost_py_upload(device, self->flags->data, self->here, count, NULL) < 0 ? -1 : 0;
}

void ost_py_usage_clear(ost_py_usage *self)
{
    PyMem_Free(self->here);
    self->here = self->anywhere = self->before = NULL;
    Py_CLEAR(self->task);
    Py_CLEAR(self->flags);
}

static bool lacks_some(const ost_py_usage *self)
{
    return memchr(self->here, 0, self->count) != NULL;
}

static bool has_changed(const ost_py_usage *self)
{
    return memcmp(self->here, self->before, self->count) != 0;
}

int ost_py_usage_post(ost_py_usage *self, ost_py_group *group, void *stream)
{
    static PyObject *maximum;
    ost_py_buffer *flags = self->flags;
    if (self->is_posted || !flags)
        return 0;
    if ((!maximum && !(maximum = PyUnicode_InternFromString("max"))) ||
        ost_py_buffer_use_on(flags, stream) < 0)
        return -1;
    const int refused =
        lacks_some(self) || has_changed(self)
            ? ost_py_upload(flags->device, flags->data, self->here, self->count, stream)
            : 0;
    const ost_py_call call = {
        .method = OST_ALL_REDUCE, .tensor = (PyObject *)flags, .op = maximum, .sync_op = Py_False};
    if (refused < 0 || !(self->task = ost_py_run((PyObject *)group, &call)))
        return -1;
    self->is_captured = refused > 0;
    self->is_posted = true;
    return 0;
}

static int read_flags(ost_py_usage *self)
{
    const ost_py_buffer *flags = self->flags;
    /* Unlike the copy's own wait, this one ends with Ctrl-C or the group's failure. */
    PyObject *none = self->task ? PyObject_CallMethod(self->task, "synchronize", NULL) : NULL;
    Py_XDECREF(none);
    if ((self->task && !none) || ost_py_task_await(&self->task) < 0)
        return -1;
    return ost_py_download(flags->device, self->anywhere, flags->data, self->count, flags->stream);
}

int ost_py_usage_await(ost_py_usage *self)
{
    const bool reads = self->flags && !self->is_captured && lacks_some(self);
    if ((reads ? read_flags(self) : ost_py_task_await(&self->task)) < 0)
        return -1;
    self->is_known = !self->is_captured || !has_changed(self);
    if (self->is_captured)
        return 0;
    if (!reads)
        memcpy(self->anywhere, self->here, self->count);
    memcpy(self->before, self->here, self->count);
    return 0;
}

int ost_py_usage_refuse(const char *method)
{
    PyErr_Format(PyExc_RuntimeError,
                 "%s: the captured step has gradients for other parameters than the step before "
                 "it, and a capture cannot ask the other members which are unused; run the same "
                 "step once before capturing it",
                 method);
    return -1;
}
