/* The NCCL backend, for CUDA tensors: loading it, its options, and its unique ids. */
#include "python/backends/backends.h"

#include "backends/nccl/library.h"
#include "backends/nccl/nccl_backend.h"
#include "backends/nccl/options.h"
#include "device/device.h"
#include "device/staging.h"
#include "python/args.h"
#include "python/errors.h"

_Static_assert(sizeof(ost_nccl_options) <= OST_OPTIONS_BYTES,
               "a communicator must hold the options");

const ost_backend *const ost_py_device_backend = &ost_nccl_backend;

int ost_py_device_load(void)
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

/* Connecting would refuse bad options too, but only after the peers have begun to connect. */
static int check_options(const ost_comm *comm)
{
    ost_nccl_options options;
    memcpy(&options, comm->options, sizeof options);
    ost_nccl_config config;
    ost_error error;
    return ost_py_check(ost_nccl_options_apply(&options, ost_nccl_version(), &config, &error),
                        &error);
}

/* NCCL has no bitwise reductions, but on bools its min and max give the same as two of them. */
static int check_reduction(const ost_op *op)
{
    if (!ost_redop_is_bitwise(op->redop) || (op->dtype.type == OST_BOOL && op->redop != OST_BXOR))
        return 0;
    PyErr_Format(PyExc_ValueError,
                 "a CUDA tensor of %s cannot be reduced with %s, which NCCL lacks; reduce a copy "
                 "in CPU memory",
                 ost_dtype_name(op->dtype).text, ost_redop_name(op->redop));
    return -1;
}

static int check_float8(const ost_op *op)
{
    enum { VERSION = 22400, CAPABILITY = 90 };
    int capability;
    ost_error error;
    if (ost_py_check(ost_cuda_capability(op->device, &capability, &error), &error) < 0)
        return -1;
    if (ost_nccl_version() >= VERSION && capability >= CAPABILITY)
        return 0;
    PyErr_Format(ost_py_BackendError,
                 "reducing %s needs NCCL 2.24 and a GPU of compute capability 9.0, but NCCL is "
                 "%d.%d.%d and CUDA device %d has %d.%d; convert the tensor to a wider type",
                 ost_dtype_name(op->dtype).text, OST_NCCL_VERSION_PARTS(ost_nccl_version()),
                 op->device, capability / 10, capability % 10);
    return -1;
}

int ost_py_device_prepare(const ost_comm *comm, ost_op *op)
{
    if (check_reduction(op) < 0)
        return -1;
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
    if (ost_py_device_load() < 0)
        return -1;
    if (op->dtype.size == 1 && ost_rules[op->kind].reduces &&
        ost_dtype_reduces_only_on_devices(op->dtype, op->redop) && check_float8(op) < 0)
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

/* One channel takes the least memory. The network is the one that the group has chosen. */
void ost_py_device_control_options(const ost_comm *user, char bytes[OST_OPTIONS_BYTES])
{
    enum { LIMITS_CHANNELS_SINCE = 21700 };
    ost_nccl_options options;
    ost_nccl_options_init(&options);
    if (ost_nccl_version() >= LIMITS_CHANNELS_SINCE)
        options.numbers.minCTAs = options.numbers.maxCTAs = 1;
    if (user->has_options)
        memcpy(options.net_name, user->options + offsetof(ost_nccl_options, net_name),
               sizeof options.net_name);
    memset(bytes, 0, OST_OPTIONS_BYTES);
    memcpy(bytes, &options, sizeof options);
}

ost_status ost_py_staging_begin(ost_request *request, ost_py_staging **made, ost_error *error)
{
    return ost_cuda_staging_begin(request, request->comm->device, made, error);
}

ost_status ost_py_staging_fetch(const ost_py_staging *staging, ost_error *error)
{
    return ost_cuda_staging_fetch(staging, error);
}

void ost_py_staging_free(ost_py_staging *staging)
{
    ost_cuda_staging_free(staging);
}

static PyObject *nccl_version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    return ost_py_device_load() < 0 ? NULL : PyLong_FromLong(ost_nccl_version());
}

static PyObject *check_driver(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    ost_error error;
    if (ost_py_check(ost_cuda_resolve_device(&(int32_t){0}, 0, &error), &error) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *unique_id(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    if (ost_py_device_load() < 0)
        return NULL;
    char id[OST_UNIQUE_ID_BYTES] = {0};
    ost_error error;
    PyThreadState *saved = PyEval_SaveThread();
    const ost_status status = ost_nccl_make_unique_id(id, &error);
    PyEval_RestoreThread(saved);
    return ost_py_check(status, &error) < 0 ? NULL : PyBytes_FromStringAndSize(id, sizeof id);
}

static PyMethodDef functions[] = {
    {"_check_driver", check_driver, METH_NOARGS, NULL},
    {"_nccl_unique_id", unique_id, METH_NOARGS, NULL},
    {"_nccl_version", nccl_version, METH_NOARGS, NULL},
    {0},
};

int ost_py_add_nccl(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
