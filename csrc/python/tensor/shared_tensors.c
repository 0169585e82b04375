/* shared_zeros: a Buffer in the arena. */
#include "python/args.h"
#include "python/tensor/buffer.h"

static bool is_exportable(ost_type type)
{
    return type >= OST_INT8 && type <= OST_FLOAT64 && type != OST_INT16 && type != OST_UINT16;
}

/* "float32", numpy.float32, numpy.dtype("float32") and torch.float32 all end in the name. */
static int read_type(PyObject *given, ost_type *type)
{
    PyObject *text =
        PyType_Check(given) ? PyObject_GetAttrString(given, "__name__") : PyObject_Str(given);
    if (!text)
        return -1;
    PyObject *prefixed = PyUnicode_FromFormat(".%U", text);
    Py_ssize_t length;
    const char *name = prefixed ? PyUnicode_AsUTF8AndSize(prefixed, &length) : NULL;
    bool found = false;
    for (ost_type each = 0; name && !found && each < OST_TYPE_COUNT; each++) {
        *type = each;
        found = is_exportable(each) && strlen(name) == (size_t)length &&
                strcmp(strrchr(name, '.') + 1, ost_dtype_name(ost_dtype_of(each)).text) == 0;
    }
    if (name && !found)
        PyErr_Format(PyExc_ValueError,
                     "dtype must be float16, bfloat16, float32, float64, or an integer type of 8, "
                     "32 or 64 bits, not %R",
                     given);
    Py_DECREF(text);
    Py_XDECREF(prefixed);
    return found ? 0 : -1;
}

static PyObject *shared_zeros(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs,
                              PyObject *kwnames)
{
    static ost_py_signature signature = {
        .function = "shared_zeros", .names = {"count", "dtype"}, .required = 1, .positional = 2};
    PyObject *given[OST_PY_MAX_PARAMETERS];
    int64_t count;
    ost_type type = OST_FLOAT32;
    if (ost_py_parse(&signature, args, nargs, kwnames, given) < 0 ||
        ost_py_integer(given[0], "count", &count) < 0 ||
        (given[1] && read_type(given[1], &type) < 0))
        return NULL;
    if (count < 0 || count > INT64_MAX / ost_dtype_of(type).size)
        return PyErr_Format(PyExc_ValueError, "no tensor has %S elements", given[0]);
    return (PyObject *)ost_py_buffer_new_shared(type, (size_t)count);
}

static PyMethodDef functions[] = {
    {"shared_zeros", OST_PY_METHOD(shared_zeros), METH_FASTCALL | METH_KEYWORDS,
     "shared_zeros($module, /, count, dtype='float32')\n--\n\n"
     "A flat CPU tensor that the ranks of a host can read where it lies, which saves a copy.\n"
     "Any framework's from_dlpack gives a view of it."},
    {0}};

int ost_py_add_shared_tensors(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
