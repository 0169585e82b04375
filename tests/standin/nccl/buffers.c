/* NCCL's allocator, and registered buffers. Both came with 2.19. */
#include "library.h"

#include <stdlib.h>

struct registration {
    const communicator *comm; /* NULL once it has ended */
    uintptr_t start, end;
};

static STANDIN_LIST(registration *) registrations;

registration *registration_find(const communicator *comm, const void *pointer, size_t size)
{
    STANDIN_EACH (each, registrations)
        if ((*each)->comm == comm && (*each)->start <= (uintptr_t)pointer &&
            (uintptr_t)pointer + size <= (*each)->end)
            return *each;
    return NULL;
}

bool registration_has_ended(const registration *used)
{
    return used && !used->comm;
}

static void end(registration *ended)
{
    ended->comm = NULL;
    standin_count("registrations", -1);
}

void registrations_end(const communicator *comm)
{
    STANDIN_EACH (each, registrations)
        if ((*each)->comm == comm)
            end(*each);
}

#if SINCE(19)
static STANDIN_LIST(void *) allocations;

static ncclResult_t enter(const char *call)
{
    STANDIN_LOCKED;
    STANDIN_TRY(library_enter(call));
    if (standin_current_device() < 0)
        return refuse(ncclUnhandledCudaError,
                      "%s: no context is current, so NCCL would take device 0", call);
    return ncclSuccess;
}

ncclResult_t ncclMemAlloc(void **ptr, size_t size)
{
    STANDIN_TRY(enter(__func__));
    CUdeviceptr address;
    const CUresult result = cuMemAlloc(&address, size);
    STANDIN_LOCKED;
    if (result)
        return fail(ncclUnhandledCudaError, "Cuda failure %d", result);
    STANDIN_PUSH(allocations, *ptr = (void *)address);
    return ncclSuccess;
}

static ncclResult_t forget_allocation(const void *pointer)
{
    STANDIN_LOCKED;
    STANDIN_EACH (each, registrations)
        if ((*each)->comm && (*each)->start == (uintptr_t)pointer)
            standin_violation("ncclMemFree: %p is still registered", pointer);
    STANDIN_EACH (each, allocations) {
        if (*each == pointer) {
            *each = NULL;
            return ncclSuccess;
        }
    }
    return refuse(ncclUnhandledCudaError, "ncclMemFree: %p is not from ncclMemAlloc", pointer);
}

/* It unmaps the memory, and waits for no kernel. */
ncclResult_t ncclMemFree(void *ptr)
{
    STANDIN_TRY(enter(__func__));
    STANDIN_TRY(forget_allocation(ptr));
    return standin_unmap((CUdeviceptr)ptr) ? ncclUnhandledCudaError : ncclSuccess;
}

static ncclResult_t find_idle(const char *call, ncclComm_t handle, communicator **comm)
{
    STANDIN_TRY(library_enter(call));
    STANDIN_TRY(comm_find(call, handle, comm));
    if ((*comm)->grouped_by)
        return refuse(ncclInvalidUsage, "%s: two threads use one communicator at once", call);
    return ncclSuccess;
}

ncclResult_t ncclCommRegister(const ncclComm_t comm, void *buff, size_t size, void **handle)
{
    STANDIN_LOCKED;
    communicator *found;
    standin_range range;
    STANDIN_TRY(find_idle(__func__, comm, &found));
    if (!standin_range_find(__func__, buff, size, false, found->device, &range))
        return fail(ncclInvalidArgument, "%s: invalid buffer %p", __func__, buff);
    const char *setting = getenv("NCCL_LOCAL_REGISTER");
    *handle = NULL;
    if (setting && *setting == '0')
        return ncclSuccess;
    registration *made = *handle = standin_alloc(sizeof *made);
    *made = (registration){found, (uintptr_t)buff, (uintptr_t)buff + size};
    STANDIN_PUSH(registrations, made);
    standin_count("registrations", 1);
    return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t comm, void *handle)
{
    STANDIN_LOCKED;
    communicator *found;
    STANDIN_TRY(find_idle(__func__, comm, &found));
    STANDIN_EACH (each, registrations) {
        if (*each == handle && (*each)->comm == found) {
            end(*each);
            return ncclSuccess;
        }
    }
    return handle ? refuse(ncclInvalidUsage, "Deregister: Could not find handle") : ncclSuccess;
}
#endif
