#include "python/job/device.h"

#include "backends/nccl/nccl_backend.h"
#include "backends/nccl/options.h"
#include "device/device.h"
#include "python/args.h"
#include "python/errors.h"

_Static_assert(sizeof(ost_nccl_options) <= OST_OPTIONS_BYTES,
               "a communicator must hold the options");

int ost_py_device_locate(ost_tensor *tensor)
{
    tensor->device = OST_ANY_DEVICE;
    if (tensor->count == 0)
        return 0;
    ost_error error;
    return ost_py_check(ost_cuda_locate(tensor->data, &tensor->device, &error), &error);
}

int ost_py_load_nccl(void)
{
    if (ost_nccl_version())
        return 0;
    PyObject *paths = ost_py_call_helper("orthostrat._interop.libraries", "nccl_paths", "()");
    const char *named, *bundled;
    int result = paths && PyArg_ParseTuple(paths, "yy", &named, &bundled) ? 0 : -1;
    ost_error error;
    if (result == 0)
        result = ost_py_check(ost_nccl_load(named, bundled, &error), &error);
    Py_XDECREF(paths);
    return result;
}

/* Connecting would refuse them too, but only once the peers are involved. */
static int check_options(const ost_comm *comm)
{
    ost_nccl_options options;
    memcpy(&options, comm->options, sizeof options);
    ost_nccl_config config;
    ost_error error;
    return ost_py_check(ost_nccl_options_apply(&options, ost_nccl_version(), &config, &error),
                        &error);
}

int ost_py_device_prepare(const ost_comm *comm, ost_op *op)
{
    ost_error error;
    if (ost_py_check(ost_job_check(comm->job, &error), &error) < 0)
        return -1;
    if (op->device == OST_ANY_DEVICE)
        op->device = comm->device;
    if (ost_py_check(ost_cuda_resolve_device(&op->device, comm->job->settings.local_rank, &error),
                     &error) < 0)
        return -1;
    if (ost_rules[op->method].pairwise ? op->root == op->position : op->size == 1)
        return 0;
    if (ost_py_load_nccl() < 0)
        return -1;
    return comm->has_options && comm->device == OST_ANY_DEVICE ? check_options(comm) : 0;
}

static int set_option(ost_nccl_options *options, PyObject *item)
{
    const char *name, *text = NULL;
    PyObject *value;
    int64_t number = 0;
    if (!PyArg_ParseTuple(item, "sO;nccl_config must map field names to values", &name, &value))
        return -1;
    if (PyUnicode_Check(value) ? !PyArg_Parse(value, "s", &text)
                               : ost_py_integer(value, name, &number) < 0)
        return -1;
    ost_error error;
    return ost_py_check(ost_nccl_options_set(options, name, number, text, &error), &error);
}

int ost_py_device_options(PyObject *config, char bytes[OST_OPTIONS_BYTES])
{
    if (!PyDict_Check(config)) {
        PyErr_Format(PyExc_TypeError, "nccl_config must be a dict, not %s",
                     Py_TYPE(config)->tp_name);
        return -1;
    }
    ost_nccl_options options;
    ost_nccl_options_init(&options);
    PyObject *items = PyDict_Items(config);
    int result = items ? 0 : -1;
    for (Py_ssize_t i = 0; result == 0 && i < PyList_GET_SIZE(items); i++)
        result = set_option(&options, PyList_GET_ITEM(items, i));
    Py_XDECREF(items);
    ost_error error;
    if (result == 0)
        result = ost_py_check(ost_nccl_options_check(&options, &error), &error);
    memset(bytes, 0, OST_OPTIONS_BYTES);
    memcpy(bytes, &options, sizeof options);
    return result;
}

static PyObject *nccl_version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    return ost_py_load_nccl() < 0 ? NULL : PyLong_FromLong(ost_nccl_version());
}

static PyMethodDef functions[] = {{"_nccl_version", nccl_version, METH_NOARGS, NULL}, {0}};

int ost_py_add_device(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
