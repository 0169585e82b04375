#include "python/strategy/schedule_type.h"

#include <structmember.h>

#include "base/hash.h"
#include "python/args.h"

/* Of (stages + micro_batches) * chunks, with which a stage's ticks grow. */
enum { MOST_SLOTS = 1 << 22 };

typedef struct {
    PyObject_HEAD
    ost_pipeline pipeline;
} schedule;

static int read_kind(PyObject *given, ost_pipeline_kind *kind)
{
    for (*kind = 0; PyUnicode_Check(given) && *kind < OST_PIPELINE_KIND_COUNT; ++*kind)
        if (PyUnicode_CompareWithASCIIString(given, ost_pipeline_kind_name(*kind)) == 0)
            return 0;
    PyErr_Format(PyUnicode_Check(given) ? PyExc_ValueError : PyExc_TypeError,
                 "the schedule must be '1f1b', which interleaves when there are several chunks, or "
                 "'gpipe', not %.100R",
                 given);
    return -1;
}

static int read_count(PyObject *given, const char *name, int64_t *count)
{
    if (ost_py_integer(given, name, count) < 0)
        return -1;
    if (*count >= 1 && *count <= MOST_SLOTS)
        return 0;
    PyErr_Format(PyExc_ValueError, "%s must be from 1 to %d, not %.100S", name, MOST_SLOTS, given);
    return -1;
}

int ost_py_read_schedule(PyObject *kind, int64_t stages, PyObject *micro_batches, PyObject *chunks,
                         ost_pipeline *pipeline)
{
    int64_t batch_count, chunk_count = 1;
    *pipeline = (ost_pipeline){.kind = OST_PIPELINE_1F1B, .stages = (int32_t)stages};
    if ((kind && read_kind(kind, &pipeline->kind) < 0) ||
        read_count(micro_batches, "micro_batches", &batch_count) < 0 ||
        (chunks && read_count(chunks, "chunks", &chunk_count) < 0))
        return -1;
    pipeline->micro_batches = (int32_t)batch_count;
    pipeline->chunks = (int32_t)chunk_count;
    if ((stages + batch_count) * chunk_count <= MOST_SLOTS)
        return 0;
    PyErr_Format(PyExc_ValueError,
                 "(stages + micro_batches) * chunks may be at most %d, but is (%d + %d) * %d",
                 MOST_SLOTS, pipeline->stages, pipeline->micro_batches, pipeline->chunks);
    return -1;
}

static PyObject *new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"kind", "stages", "micro_batches", "chunks", NULL};
    PyObject *kind, *stages, *micro_batches, *chunks = NULL;
    int64_t stage_count;
    ost_pipeline pipeline;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOO|$O:Schedule", keywords, &kind, &stages,
                                     &micro_batches, &chunks) ||
        read_count(stages, "stages", &stage_count) < 0 ||
        ost_py_read_schedule(kind, stage_count, micro_batches, chunks, &pipeline) < 0)
        return NULL;
    schedule *self = (schedule *)type->tp_alloc(type, 0);
    if (self)
        self->pipeline = pipeline;
    return (PyObject *)self;
}

static PyObject *list_passes(const ost_pipeline *pipeline, PyObject *given, bool with_ticks)
{
    int64_t stage;
    if (ost_py_integer(given, "stage", &stage) < 0)
        return NULL;
    if (stage < 0 || stage >= pipeline->stages)
        return PyErr_Format(PyExc_ValueError, "stage must be from 0 to %d, not %.100S",
                            pipeline->stages - 1, given);
    PyObject *passes = PyList_New(0);
    const int64_t ticks = ost_pipeline_tick_count(pipeline, OST_DIRECTION_COUNT);
    for (int64_t number = 0; passes && number < ticks; number++) {
        const ost_tick tick =
            ost_pipeline_tick(pipeline, OST_DIRECTION_COUNT, (int32_t)stage, number);
        if (!tick.has_pass)
            continue;
        PyObject *name = PyUnicode_InternFromString(ost_direction_name(tick.pass.direction));
        PyObject *item = Py_BuildValue(with_ticks ? "(NiiL)" : "(Nii)", name, tick.pass.micro_batch,
                                       tick.pass.chunk, (long long)number);
        if (!item || PyList_Append(passes, item) < 0)
            Py_CLEAR(passes);
        Py_XDECREF(item);
    }
    return passes;
}

static PyObject *steps(schedule *self, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"stage", NULL};
    PyObject *stage;
    return PyArg_ParseTupleAndKeywords(args, kwargs, "O:steps", keywords, &stage)
               ? list_passes(&self->pipeline, stage, false)
               : NULL;
}

/* As `steps`, each with the number of its tick. */
static PyObject *steps_with_ticks(schedule *self, PyObject *stage)
{
    return list_passes(&self->pipeline, stage, true);
}

static PyObject *to_svg(PyObject *self, PyObject *Py_UNUSED(none))
{
    return ost_py_call_helper("orthostrat._show.schedule", "to_svg", "(O)", self);
}

static PyObject *repr_svg(PyObject *self, PyObject *Py_UNUSED(none))
{
    return ost_py_call_helper("orthostrat._show.schedule", "for_notebook", "(O)", self);
}

static PyObject *get_arguments(schedule *self, PyObject *Py_UNUSED(none))
{
    const ost_pipeline *pipeline = &self->pipeline;
    return Py_BuildValue("(sii){si}", ost_pipeline_kind_name(pipeline->kind), pipeline->stages,
                         pipeline->micro_batches, "chunks", pipeline->chunks);
}

static PyObject *get_kind(schedule *self, void *Py_UNUSED(closure))
{
    return PyUnicode_FromString(ost_pipeline_kind_name(self->pipeline.kind));
}

static PyObject *get_bubble(schedule *self, void *Py_UNUSED(closure))
{
    return PyFloat_FromDouble(ost_pipeline_idle(&self->pipeline) / self->pipeline.micro_batches);
}

static PyObject *repr(schedule *self)
{
    const ost_pipeline *pipeline = &self->pipeline;
    return PyUnicode_FromFormat(pipeline->chunks > 1 ? "Schedule('%s', %d, %d, chunks=%d)"
                                                     : "Schedule('%s', %d, %d)",
                                ost_pipeline_kind_name(pipeline->kind), pipeline->stages,
                                pipeline->micro_batches, pipeline->chunks);
}

static PyObject *compare(schedule *self, PyObject *other, int op)
{
    if (!Py_IS_TYPE(other, Py_TYPE(self)) || (op != Py_EQ && op != Py_NE))
        Py_RETURN_NOTIMPLEMENTED;
    const int order = memcmp(&self->pipeline, &((schedule *)other)->pipeline, sizeof(ost_pipeline));
    Py_RETURN_RICHCOMPARE(order, 0, op);
}

static Py_hash_t hash(schedule *self)
{
    return (Py_hash_t)(ost_hash_bytes((const char *)&self->pipeline, sizeof self->pipeline) >> 1U);
}

static PyMethodDef methods[] = {
    {"steps", OST_PY_METHOD(steps), METH_VARARGS | METH_KEYWORDS,
     "steps($self, /, stage)\n--\n\n"
     "The stage's passes in order, each as ('forward' or 'backward', micro_batch, chunk)."},
    {"to_svg", to_svg, METH_NOARGS,
     "to_svg($self, /)\n--\n\nA picture of one step, with a row for each stage."},
    {"_repr_svg_", repr_svg, METH_NOARGS, NULL},
    {"_steps_with_ticks", OST_PY_METHOD(steps_with_ticks), METH_O, NULL},
    {"__getnewargs_ex__", OST_PY_METHOD(get_arguments), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"stages", T_INT, offsetof(schedule, pipeline.stages), READONLY, NULL},
    {"micro_batches", T_INT, offsetof(schedule, pipeline.micro_batches), READONLY, NULL},
    {"chunks", T_INT, offsetof(schedule, pipeline.chunks), READONLY, "How many each stage has."},
    {0},
};

static PyGetSetDef properties[] = {
    {"kind", (getter)get_kind, NULL, "'1f1b' or 'gpipe'.", NULL},
    {"bubble", (getter)get_bubble, NULL,
     "The time for which each of equal stages idles, divided by the time for which it computes.",
     NULL},
    {0},
};

int ost_py_add_schedule(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_doc, "Schedule(kind, stages, micro_batches, *, chunks=1)\n--\n\n"
                    "The order in which a pipeline's stages run their passes. kind is '1f1b',\n"
                    "which interleaves when there are several chunks, or 'gpipe'."},
        {Py_tp_new, new},
        {Py_tp_repr, repr},
        {Py_tp_richcompare, compare},
        {Py_tp_hash, hash},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {Py_tp_getset, properties},
        {0, NULL}};
    PyType_Spec spec = {.name = "orthostrat.Schedule",
                        .basicsize = sizeof(schedule),
                        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
                        .slots = slots};
    return ost_py_add_type(module, &spec, NULL) ? 0 : -1;
}
