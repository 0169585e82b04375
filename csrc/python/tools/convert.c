/* Private entry points to NVRTC and to conversions, for the doctor and the tests. */
#include "python/module.h"

#include "device/compiler.h"
#include "device/convert_kernel.h"
#include "device/device.h"
#include "python/errors.h"
#include "python/tensor/copy.h"
#include "python/tensor/view.h"
#include "training/merge.h"

static int load_nvrtc(void)
{
    PyObject *path = ost_py_call_helper("orthostrat._interop.libraries", "nvrtc_path", "()");
    const char *bundled = path ? PyBytes_AsString(path) : NULL;
    ost_error error;
    const int result = bundled ? ost_py_check(ost_nvrtc_load(bundled, &error), &error) : -1;
    Py_XDECREF(path);
    return result;
}

static PyObject *nvrtc(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    if (load_nvrtc() < 0)
        return NULL;
    return Py_BuildValue("iiy", ost_nvrtc.major, ost_nvrtc.minor, ost_nvrtc.path);
}

static PyObject *compile(const char *source, PyObject *argument)
{
    int capability;
    ost_nvrtc_output output;
    ost_error error;
    if (!PyArg_Parse(argument, "i", &capability) || load_nvrtc() < 0 ||
        ost_py_check(ost_nvrtc_compile(source, capability, &output, &error), &error) < 0)
        return NULL;
    PyObject *result = Py_BuildValue("y#s", output.image, (Py_ssize_t)output.bytes, output.log);
    ost_nvrtc_output_free(&output);
    return result;
}

static PyObject *compile_convert(PyObject *Py_UNUSED(module), PyObject *capability)
{
    return compile(ost_convert_kernel_source, capability);
}

static PyObject *compile_merge(PyObject *Py_UNUSED(module), PyObject *capability)
{
    return compile(ost_merge_kernel_source, capability);
}

static int read_conversion(PyObject *pair, ost_conversion *conversion, int32_t *device)
{
    PyObject *target, *source;
    ost_tensor to, from;
    if (!PyArg_Parse(pair, "(OO)", &target, &source) || ost_py_view_peek(target, &to) < 0 ||
        ost_py_view_peek(source == Py_None ? target : source, &from) < 0)
        return -1;
    *conversion = (ost_conversion){to.data, source == Py_None ? NULL : from.data, to.count,
                                   to.dtype.type, from.dtype.type};
    *device = to.device;
    return 0;
}

static int run_conversions(int32_t device, const ost_conversion *conversions, size_t count,
                           int divisor, void *stream)
{
    ost_error error;
    if (device != OST_CPU && ost_py_check(ost_cuda_resolve_device(&device, 0, &error), &error) < 0)
        return -1;
    if (ost_py_prepare_conversions(device) < 0)
        return -1;
    return ost_py_convert(device, conversions, count, divisor, stream);
}

/* Takes a list of (to, from or None), a divisor and a stream. It trusts them as ost_convert_all
 * does.
 */
static PyObject *convert_all(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *pairs;
    int divisor;
    unsigned long long stream;
    if (!PyArg_ParseTuple(args, "O!iK", &PyList_Type, &pairs, &divisor, &stream))
        return NULL;
    const Py_ssize_t count = PyList_GET_SIZE(pairs);
    ost_conversion *conversions = PyMem_Calloc((size_t)count, sizeof *conversions);
    if (!conversions)
        return PyErr_NoMemory();
    int32_t device = OST_CPU;
    int result = 0;
    for (Py_ssize_t i = 0; result == 0 && i < count; i++)
        result = read_conversion(PyList_GET_ITEM(pairs, i), &conversions[i], &device);
    if (result == 0)
        result = run_conversions(device, conversions, (size_t)count, divisor, (void *)stream);
    PyMem_Free(conversions);
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {{"_nvrtc", nvrtc, METH_NOARGS, NULL},
                                  {"_compile_convert", compile_convert, METH_O, NULL},
                                  {"_compile_merge", compile_merge, METH_O, NULL},
                                  {"_convert_all", convert_all, METH_VARARGS, NULL},
                                  {0}};

int ost_py_add_convert(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
