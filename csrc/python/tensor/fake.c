#include "python/tensor/fake.h"

PyObject *ost_py_fake_tensor_hook;

int ost_py_find_fake_tensors(PyObject *input, PyObject *output, bool *found)
{
    PyObject *answer = PyObject_CallFunctionObjArgs(
        ost_py_fake_tensor_hook, input ? input : Py_None, output ? output : Py_None, NULL);
    *found = answer == Py_True;
    Py_XDECREF(answer);
    return answer ? 0 : -1;
}

static PyObject *set_hook(PyObject *Py_UNUSED(module), PyObject *hook)
{
    Py_XSETREF(ost_py_fake_tensor_hook, Py_NewRef(hook));
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"_set_fake_tensor_hook", set_hook, METH_O,
     "_set_fake_tensor_hook($module, hook, /)\n--\n\n"
     "Has each call ask hook(input, output) whether any of its tensors is fake."},
    {0}};

int ost_py_add_fake_tensors(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
