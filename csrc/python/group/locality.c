/* Names a group's backend, and warns of a tensor-parallel group that spans hosts. */
#include "python/group/locality.h"

#include "comm/failure.h"
#include "comm/route.h"
#include "python/errors.h"
#include "python/gil.h"

void ost_py_refuse_host_tensors(const ost_comm *comm)
{
    PyErr_Format(PyExc_ValueError,
                 "CPU tensors cannot be sent among members that share only NCCL; move the "
                 "tensors to CUDA device %d, or use broadcast_object or all_gather_object",
                 (int)comm->device);
}

static ost_status find_host_backend(ost_comm *comm, int64_t timeout, const ost_backend **backend,
                                    ost_error *error)
{
    OST_TRY(ost_job_check(comm->job, error));
    ost_py_waiter waiter = ost_py_waiter_begin();
    const ost_status status = ost_route_await(comm, timeout, &waiter.base, backend, error);
    ost_py_waiter_end(&waiter);
    OST_TRY(status);
    return (*backend)->objects_only ? ost_route_refuse_tensors(comm->job, error) : OST_OK;
}

PyObject *ost_py_name_backend(ost_py_group *group, int32_t device)
{
    ost_comm *comm = group->comm;
    const ost_job *job = comm->job;
    const ost_backend *backend =
        device == OST_CPU ? job->settings.cpu_backend : job->settings.device_backend;
    if (!backend) {
        ost_py_refuse_host_tensors(comm);
        return NULL;
    }
    if (device != OST_CPU || !job->bootstrap.inter_node_backend)
        return PyUnicode_FromString(backend->name);
    ost_error error;
    ost_comm_retain(comm);
    const ost_status status = find_host_backend(comm, group->timeout, &backend, &error);
    if (status != OST_OK)
        ost_error_prefix_group(comm, group->label, "backend_for", &error);
    ost_comm_release(comm);
    return ost_py_check(status, &error) < 0 ? NULL : PyUnicode_FromString(backend->name);
}

const char *ost_py_guess_backend(const ost_request *request)
{
    if (request->op.device != OST_CPU)
        return request->backend->name;
    const ost_backend *backend = ost_route_cpu_backend(request->comm, &request->op);
    return backend ? backend->name : "the host";
}

int ost_py_check_locality(const ost_py_group *group)
{
    ost_comm *comm = group->comm;
    const ost_job *job = comm->job;
    comm->wants_one_host = job->oob && comm->locality == OST_LOCALITY_UNKNOWN;
    if (comm->locality != OST_INTER_NODE || comm->position != 0)
        return 0;
    int32_t node_local = 0;
    for (int32_t rank = 0; rank < job->settings.size; rank++)
        node_local += job->hosts ? job->hosts[rank] == job->bootstrap.host
                                 : ost_peers_bell(job->peers, rank) != NULL;
    PyObject *none = ost_py_call_helper("orthostrat._job.hosts", "warn_if_needlessly_inter_node",
                                        "(Oi)", group, node_local);
    Py_XDECREF(none);
    return none ? 0 : -1;
}
