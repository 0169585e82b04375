/* Connects groups by posting a connect request to each. */
#include "python/collectives/connect.h"

#include "python/args.h"
#include "python/backends/backends.h"
#include "python/collectives/dispatch.h"

int ost_py_read_device(PyObject *device, int32_t *index)
{
    *index = OST_CPU;
    if (!ost_py_given(device))
        return 0;
    PyObject *value =
        ost_py_call_helper("orthostrat._interop.tensors", "device_index", "(O)", device);
    const int parsed = value ? PyArg_Parse(value, "i", index) : 0;
    Py_XDECREF(value);
    return parsed ? 0 : -1;
}

/* The caller releases `*work`, even on failure. */
static int prepare(ost_py_work **work, ost_py_connection connection, int32_t device)
{
    *work =
        ost_py_work_new((ost_py_group *)connection.group, &(ost_py_call){.method = OST_CONNECT});
    if (!*work)
        return -1;
    ost_request *request = &(*work)->request;
    if (connection.for_p2p) {
        request->op.method = OST_SEND;
        request->op.root = request->op.size - 1 - request->op.position;
    }
    if (device == OST_CPU && request->backend)
        return 0;
    /* Without a CPU backend, everything goes through the group's device. */
    request->op.device = device == OST_CPU ? OST_ANY_DEVICE : device;
    request->backend = request->comm->job->settings.device_backend;
    return ost_py_device_prepare(request->comm, &request->op);
}

int ost_py_connect(const ost_py_connection *connections, size_t count, PyObject *device)
{
    int32_t index;
    if (ost_py_read_device(device, &index) < 0)
        return -1;
    ost_py_work **works = calloc(count + 1, sizeof(ost_py_work *));
    if (!works) {
        PyErr_NoMemory();
        return -1;
    }
    int result = 0;
    for (size_t i = 0; result == 0 && i < count; i++)
        result = prepare(&works[i], connections[i], index);
    if (result == 0)
        result = ost_py_dispatch(works, count, true);
    for (size_t i = 0; works[i]; i++)
        ost_py_work_release(works[i]);
    free(works);
    return result;
}
