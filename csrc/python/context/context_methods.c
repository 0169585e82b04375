/* The methods of ParallelContext, with their table. */
#include "python/context/context_methods.h"

#include "python/args.h"
#include "python/context/fusion.h"
#include "python/group/group.h"
#include "python/job/job.h"
#include "python/strategy/strategy.h"
#include "python/tensor/view.h"

static PyObject *none_unless_failed(int result)
{
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *update(ost_py_context *self, PyObject *args, PyObject *kwargs)
{
    if (!PyArg_ParseTuple(args, ":update"))
        return NULL;
    return none_unless_failed(ost_py_context_update(self, kwargs, true));
}

static PyObject *reset(ost_py_context *self, PyObject *names)
{
    return none_unless_failed(ost_py_context_reset(self, names));
}

static PyObject *is_set(ost_py_context *self, PyObject *name)
{
    const int setting = ost_py_setting_find(name);
    return setting < 0 ? NULL : PyBool_FromLong(self->settings.given[setting] != NULL);
}

static PyObject *get_device_num_is_set(ost_py_context *self, PyObject *Py_UNUSED(none))
{
    return PyBool_FromLong(self->settings.given[OST_SETTING_DEVICE_NUM] != NULL);
}

static PyObject *get_global_rank_is_set(ost_py_context *self, PyObject *Py_UNUSED(none))
{
    return PyBool_FromLong(self->settings.given[OST_SETTING_GLOBAL_RANK] != NULL);
}

static PyObject *get_parameter_broadcast_is_set(ost_py_context *self, PyObject *Py_UNUSED(none))
{
    return PyBool_FromLong(self->settings.given[OST_SETTING_PARAMETER_BROADCAST] != NULL);
}

static PyObject *set_enable_fusion(ost_py_context *self, PyObject *value)
{
    return none_unless_failed(ost_py_context_set(self, OST_SETTING_ENABLE_FUSION, value));
}

static PyObject *get_enable_fusion(ost_py_context *self, PyObject *Py_UNUSED(none))
{
    return ost_py_context_get(self, OST_SETTING_ENABLE_FUSION);
}

static PyObject *set_list(ost_py_context *self, ost_setting setting, char *keyword, PyObject *args,
                          PyObject *kwargs)
{
    char *keywords[] = {keyword, "group", NULL};
    PyObject *list, *group = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O|O", keywords, &list, &group))
        return NULL;
    return none_unless_failed(ost_py_context_set_fusion(self, setting, list, group));
}

static PyObject *set_indices(ost_py_context *self, PyObject *args, PyObject *kwargs)
{
    return set_list(self, OST_SETTING_FUSION_INDICES, "indices", args, kwargs);
}

static PyObject *set_sizes(ost_py_context *self, PyObject *args, PyObject *kwargs)
{
    return set_list(self, OST_SETTING_FUSION_PERCENTAGES, "sizes", args, kwargs);
}

static PyObject *get_list(ost_py_context *self, Py_ssize_t which, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"group", NULL};
    PyObject *group = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|O", keywords, &group))
        return NULL;
    PyObject *fusion = ost_py_context_fusion(self, group);
    PyObject *list = fusion ? PySequence_List(PyTuple_GET_ITEM(fusion, which)) : NULL;
    Py_XDECREF(fusion);
    return list;
}

static PyObject *get_indices(ost_py_context *self, PyObject *args, PyObject *kwargs)
{
    return get_list(self, 0, args, kwargs);
}

static PyObject *get_sizes(ost_py_context *self, PyObject *args, PyObject *kwargs)
{
    return get_list(self, 1, args, kwargs);
}

static PyObject *get_state(ost_py_context *self, PyObject *Py_UNUSED(none))
{
    PyObject *given = ost_py_context_given(self);
    return given ? Py_BuildValue("NN", given, PyDict_Copy(self->group_fusions)) : NULL;
}

static int restore_group(ost_py_context *context, PyObject *item)
{
    PyObject *name, *indices, *percentages;
    if (!PyArg_ParseTuple(item, "U(OO):__setstate__", &name, &indices, &percentages) ||
        ost_py_context_set_fusion(context, OST_SETTING_FUSION_INDICES, indices, name) < 0)
        return -1;
    return ost_py_context_set_fusion(context, OST_SETTING_FUSION_PERCENTAGES, percentages, name);
}

/* The state is not checked against the job, so that any job can open a checkpoint's context. */
static PyObject *set_state(ost_py_context *self, PyObject *args)
{
    PyObject *given, *groups;
    if (!PyArg_ParseTuple(args, "(O!O!):__setstate__", &PyDict_Type, &given, &PyDict_Type, &groups))
        return NULL;
    PyObject *items = PyDict_Items(groups);
    int result = items ? ost_py_context_update(self, given, false) : -1;
    for (Py_ssize_t i = 0; result == 0 && i < PyList_GET_SIZE(items); i++)
        result = restore_group(self, PyList_GET_ITEM(items, i));
    Py_XDECREF(items);
    return none_unless_failed(result);
}

static PyObject *reduce(ost_py_context *self, PyObject *Py_UNUSED(none))
{
    return Py_BuildValue("O()N", Py_TYPE(self), get_state(self, NULL));
}

static PyObject *check_job(ost_py_context *self, PyObject *Py_UNUSED(none))
{
    int32_t rank, world_size;
    if (ost_py_job_rank_and_size(&rank, &world_size) < 0)
        return NULL;
    return none_unless_failed(ost_py_settings_check_job(&self->settings, rank, world_size));
}

static PyObject *attach(ost_py_context *self, PyObject *group)
{
    if (ost_py_is_group(group))
        ost_py_group_set_context((ost_py_group *)group, self);
    else if (!ost_py_strategy_set_context(group, self))
        return PyErr_Format(PyExc_TypeError, "group must be a Group, not %s",
                            Py_TYPE(group)->tp_name);
    Py_RETURN_NONE;
}

static PyObject *new_group(ost_py_context *self, PyObject *args)
{
    PyObject *ranks, *name;
    ost_ranks members;
    if (!PyArg_ParseTuple(args, "OU", &ranks, &name) || ost_py_ranks_from(ranks, &members) < 0)
        return NULL;
    PyObject *group = ost_py_group_new(&members, NULL, name);
    ost_ranks_free(&members);
    if (group)
        ost_py_group_set_context((ost_py_group *)group, self);
    return group;
}

/* What replicas of a parameter must have in common, as text; then its address and bytes. */
static PyObject *describe_parameter(PyObject *Py_UNUSED(self), PyObject *args)
{
    PyObject *object;
    int written;
    ost_tensor tensor;
    if (!PyArg_ParseTuple(args, "Op", &object, &written) || ost_py_view_peek(object, &tensor) < 0)
        return NULL;
    if (!tensor.contiguous || (written && tensor.readonly))
        return PyErr_Format(PyExc_ValueError, "it is %s",
                            tensor.contiguous ? "read-only" : "not C-contiguous");
    PyObject *text = PyUnicode_FromFormat("%s of shape %s on %s", ost_dtype_name(tensor.dtype).text,
                                          ost_shape_name(ost_tensor_shape(&tensor)).text,
                                          tensor.device == OST_CPU ? "the host" : "a CUDA device");
    return Py_BuildValue("NNN", text, PyLong_FromVoidPtr(tensor.data),
                         PyLong_FromSize_t(tensor.count * tensor.dtype.size));
}

/* Calls `function` as a method of `self`. Takes over the reference to it, which may be NULL. */
static PyObject *call_as_method(PyObject *function, PyObject *self, PyObject *args,
                                PyObject *kwargs)
{
    PyObject *method = function ? PyMethod_New(function, self) : NULL;
    PyObject *result = method ? PyObject_Call(method, args, kwargs) : NULL;
    Py_XDECREF(method);
    Py_XDECREF(function);
    return result;
}

#define IN_PYTHON(name, function)                                           \
    static PyObject *name(PyObject *self, PyObject *args, PyObject *kwargs) \
    {                                                                       \
        return call_as_method(function, self, args, kwargs);                \
    }

IN_PYTHON(broadcast_parameters,
          ost_py_import("orthostrat._context.data_parallel", "broadcast_parameters"))
IN_PYTHON(batch_rows, ost_py_import("orthostrat._context.data_parallel", "batch_rows"))
IN_PYTHON(build_strategy, ost_py_import("orthostrat._context.strategy", "build_strategy"))
IN_PYTHON(plan, ost_py_import("orthostrat._context.strategy", "plan"))
IN_PYTHON(save_strategy, ost_py_import("orthostrat._context.strategy", "save_strategy"))
IN_PYTHON(load_strategy, ost_py_import("orthostrat._context.strategy", "load_strategy"))
IN_PYTHON(load_groups, ost_py_import("orthostrat._context.strategy", "load_groups"))

#define WITH_KEYWORDS(function) OST_PY_METHOD(function), METH_VARARGS | METH_KEYWORDS

PyMethodDef ost_py_context_methods[] = {
    {"update", WITH_KEYWORDS(update),
     "update($self, /, **settings)\n--\n\n"
     "Change several settings together. If anything is refused, nothing changes."},
    {"reset", OST_PY_METHOD(reset), METH_VARARGS,
     "reset($self, /, *names)\n--\n\n"
     "Unset these settings, or with no names all of them and the groups' fusion lists."},
    {"is_set", OST_PY_METHOD(is_set), METH_O,
     "is_set($self, name, /)\n--\n\nWhether the setting was given, even with its default value."},
    {"get_device_num_is_set", OST_PY_METHOD(get_device_num_is_set), METH_NOARGS,
     "get_device_num_is_set($self, /)\n--\n\nMindSpore's name for is_set('device_num')."},
    {"get_global_rank_is_set", OST_PY_METHOD(get_global_rank_is_set), METH_NOARGS,
     "get_global_rank_is_set($self, /)\n--\n\nMindSpore's name for is_set('global_rank')."},
    {"get_parameter_broadcast_is_set", OST_PY_METHOD(get_parameter_broadcast_is_set), METH_NOARGS,
     "get_parameter_broadcast_is_set($self, /)\n--\n\n"
     "MindSpore's name for is_set('parameter_broadcast')."},
    {"set_enable_all_reduce_fusion", OST_PY_METHOD(set_enable_fusion), METH_O,
     "set_enable_all_reduce_fusion($self, enable, /)\n--\n\nMindSpore's way to set the switch."},
    {"get_enable_all_reduce_fusion", OST_PY_METHOD(get_enable_fusion), METH_NOARGS,
     "get_enable_all_reduce_fusion($self, /)\n--\n\nMindSpore's way to read the switch."},
    {"set_all_reduce_fusion_split_indices", WITH_KEYWORDS(set_indices),
     "set_all_reduce_fusion_split_indices($self, /, indices, group='')\n--\n\n"
     "Set all_reduce_fusion_config for one Group or group name, or else for all."},
    {"get_all_reduce_fusion_split_indices", WITH_KEYWORDS(get_indices),
     "get_all_reduce_fusion_split_indices($self, /, group='')\n--\n\n"
     "The indices that hold for that group."},
    {"set_all_reduce_fusion_split_sizes", WITH_KEYWORDS(set_sizes),
     "set_all_reduce_fusion_split_sizes($self, /, sizes, group='')\n--\n\n"
     "Set the percentages for one Group or group name, or else for all."},
    {"get_all_reduce_fusion_split_sizes", WITH_KEYWORDS(get_sizes),
     "get_all_reduce_fusion_split_sizes($self, /, group='')\n--\n\n"
     "The percentages that hold for that group."},
    {"broadcast_parameters", WITH_KEYWORDS(broadcast_parameters),
     "broadcast_parameters($self, /, tensors, group)\n--\n\n"
     "Overwrite the tensors with the bytes of the group's first member's, unless\n"
     "parameter_broadcast has been set to False. Returns whether it did."},
    {"batch_rows", WITH_KEYWORDS(batch_rows),
     "batch_rows($self, /, rows, group)\n--\n\n"
     "The slice that this rank takes of a batch of that many rows: all of it under full_batch,\n"
     "and else its block among the members of a Group, or along a strategy's dp axis."},
    {"build_strategy", WITH_KEYWORDS(build_strategy),
     "build_strategy($self, /, fused_strategy_dict=None, *, ranks=None, keep_order=False, "
     "**degrees)\n--\n\n"
     "The OrthogonalStrategy that the settings call for. Its axes, slowest first, are pp, dp,\n"
     "any others that are given a degree, and mp; dp takes the ranks that are left.\n"
     "Under auto_parallel it takes the arguments of `plan` as keywords, and builds that plan."},
    {"plan", WITH_KEYWORDS(plan),
     "plan($self, /, model, cluster, **choices)\n--\n\n"
     "The Plan that auto_parallel builds. `choices` are orthostrat.plan's keywords."},
    {"save_strategy", WITH_KEYWORDS(save_strategy),
     "save_strategy($self, /, tensors, strategy)\n--\n\n"
     "If strategy_ckpt_save_file is set, record in it the layout and each tensor's full shape,\n"
     "type and placement. The arguments are save_sharded's. Returns whether it did."},
    {"load_strategy", WITH_KEYWORDS(load_strategy),
     "load_strategy($self, /, path=None)\n--\n\n"
     "The layout and parameters in a strategy file, by default strategy_ckpt_load_file."},
    {"load_groups", WITH_KEYWORDS(load_groups),
     "load_groups($self, /, path=None)\n--\n\n"
     "This rank's Groups, by name, remade from a group file, by default group_ckpt_save_file."},
    {"_new_group", OST_PY_METHOD(new_group), METH_VARARGS, NULL},
    {"_describe_parameter", describe_parameter, METH_VARARGS | METH_STATIC, NULL},
    {"_fusion", OST_PY_METHOD(ost_py_context_fusion), METH_O, NULL},
    {"_attach", OST_PY_METHOD(attach), METH_O, NULL},
    {"_check_job", OST_PY_METHOD(check_job), METH_NOARGS, NULL},
    {"__getstate__", OST_PY_METHOD(get_state), METH_NOARGS, NULL},
    {"__setstate__", OST_PY_METHOD(set_state), METH_VARARGS, NULL},
    {"__reduce__", OST_PY_METHOD(reduce), METH_NOARGS, NULL},
    {0},
};
