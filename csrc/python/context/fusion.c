/* Stores and looks up fusion lists by the name of a group. */
#include "python/context/fusion.h"

#include "python/group/group.h"

/* A new reference to a plain str, which is empty for the general lists. */
static PyObject *name_of(PyObject *group)
{
    if (!group)
        return PyUnicode_FromString("");
    if (PyUnicode_Check(group))
        return PyUnicode_FromObject(group);
    if (!ost_py_is_group(group))
        return PyErr_Format(PyExc_TypeError, "group must be a Group or its name, not %s",
                            Py_TYPE(group)->tp_name);
    PyObject *name = PyObject_GetAttrString(group, "name");
    if (name)
        Py_SETREF(name, PyUnicode_FromObject(name));
    return name;
}

static int set_own_list(ost_py_context *context, PyObject *name, ost_setting setting,
                        PyObject *list)
{
    const bool is_indices = setting == OST_SETTING_FUSION_INDICES;
    PyObject *before = PyDict_GetItem(context->group_fusions, name);
    PyObject *other = before ? Py_NewRef(PyTuple_GET_ITEM(before, is_indices)) : PyTuple_New(0);
    if (!other)
        return -1;
    PyObject *indices = is_indices ? list : other, *percentages = is_indices ? other : list;
    int result = ost_py_settings_check_fusion(indices, percentages, name);
    if (result == 0 && PyTuple_GET_SIZE(list) + PyTuple_GET_SIZE(other) > 0) {
        PyObject *after = PyTuple_Pack(2, indices, percentages);
        result = after ? PyDict_SetItem(context->group_fusions, name, after) : -1;
        Py_XDECREF(after);
    } else if (result == 0 && before) {
        result = PyDict_DelItem(context->group_fusions, name);
    }
    Py_DECREF(other);
    return result;
}

int ost_py_context_set_fusion(ost_py_context *context, ost_setting setting, PyObject *list,
                              PyObject *group)
{
    PyObject *name = name_of(group);
    PyObject *read = name ? ost_py_setting_read(setting, list) : NULL;
    int result = -1;
    if (read)
        result = PyUnicode_GET_LENGTH(name) == 0 ? ost_py_context_set(context, setting, read)
                                                 : set_own_list(context, name, setting, read);
    Py_XDECREF(read);
    Py_XDECREF(name);
    return result;
}

PyObject *ost_py_context_fusion(ost_py_context *context, PyObject *group)
{
    PyObject *name = name_of(group);
    PyObject *fusion = name ? PyTuple_New(3) : NULL;
    PyObject *own = fusion ? PyDict_GetItem(context->group_fusions, name) : NULL;
    static const ost_setting parts[] = {OST_SETTING_FUSION_INDICES, OST_SETTING_FUSION_PERCENTAGES,
                                        OST_SETTING_FUSION_BYTES};
    for (Py_ssize_t i = 0; fusion && i < 3; i++) {
        PyObject *part = own && i < PyTuple_GET_SIZE(own)
                             ? PyTuple_GET_ITEM(own, i)
                             : ost_py_settings_get(&context->settings, parts[i]);
        PyTuple_SET_ITEM(fusion, i, Py_NewRef(part));
    }
    Py_XDECREF(name);
    return fusion;
}
