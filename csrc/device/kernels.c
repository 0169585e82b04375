#include "device/kernels.h"

#include <stdlib.h>

#include "device/compiler.h"
#include "device/device.h"
#include "device/driver.h"

/* The list only grows, at its head, so any thread may read it while one adds to it. */
typedef struct prepared {
    const struct prepared *next;
    const ost_cuda_kernel *kernel;
    int32_t device;
    int capability;
    const char *image; /* shared by devices of one capability */
    CUfunction function;
} prepared;

static const prepared *_Atomic all_prepared;

static const prepared *find_prepared(int32_t device, const ost_cuda_kernel *kernel)
{
    const prepared *each = all_prepared;
    while (each && (each->device != device || each->kernel != kernel))
        each = each->next;
    return each;
}

static void append_versions(ost_error *error)
{
    int driver = 0;
    ost_cuda.cuDriverGetVersion(&driver);
    ost_error_append(
        error, "; NVRTC %d.%d (%s) compiled the kernel, and the driver is for CUDA %d.%d",
        ost_nvrtc.major, ost_nvrtc.minor, ost_nvrtc.path, driver / 1000, driver % 1000 / 10);
    if (ost_nvrtc.major > driver / 1000)
        ost_error_append(error, ", so update the driver or install CUDA %d's NVRTC", driver / 1000);
}

/* A driver that loads lazily does so when the function is asked for, and not at its launch. */
static ost_status load(prepared *fresh, ost_error *error)
{
    ost_cuda_scope scope;
    OST_TRY(ost_cuda_scope_enter_device(fresh->device, &scope, error));
    CUmodule module;
    ost_status status = OST_CUDA(error, cuModuleLoadData, &module, fresh->image);
    if (status == OST_OK)
        status =
            OST_CUDA(error, cuModuleGetFunction, &fresh->function, module, fresh->kernel->name);
    if (status != OST_OK)
        append_versions(error);
    return ost_cuda_scope_leave(&scope, status);
}

static ost_status prepare(prepared *fresh, ost_error *error)
{
    OST_TRY(ost_cuda_capability(fresh->device, &fresh->capability, error));
    for (const prepared *each = all_prepared; each; each = each->next) {
        if (each->kernel == fresh->kernel && each->capability == fresh->capability) {
            fresh->image = each->image;
            return load(fresh, error);
        }
    }
    ost_nvrtc_output output;
    OST_TRY(ost_nvrtc_compile(fresh->kernel->source, fresh->capability, &output, error));
    fresh->image = output.image;
    const ost_status status = load(fresh, error);
    if (status == OST_OK)
        output.image = NULL;
    ost_nvrtc_output_free(&output);
    return status;
}

ost_status ost_cuda_prepare_kernel(int32_t device, const ost_cuda_kernel *kernel, ost_error *error)
{
    if (find_prepared(device, kernel))
        return OST_OK;
    prepared *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return ost_fail_memory(error);
    *fresh = (prepared){.next = all_prepared, .kernel = kernel, .device = device};
    const ost_status status = prepare(fresh, error);
    if (status == OST_OK)
        all_prepared = fresh;
    else
        free(fresh);
    return status;
}

ost_status ost_cuda_launch_kernel(int32_t device, const ost_cuda_kernel *kernel, unsigned blocks,
                                  unsigned threads, void *parameter, void *stream, ost_error *error)
{
    const prepared *found = find_prepared(device, kernel);
    if (!found)
        return ost_fail(error, OST_ERR_BACKEND, "%s was not prepared on CUDA device %d",
                        kernel->name, device);
    ost_cuda_scope scope;
    OST_TRY(ost_cuda_scope_enter_device(device, &scope, error));
    return ost_cuda_scope_leave(&scope, OST_CUDA(error, cuLaunchKernel, found->function, blocks, 1,
                                                 1, threads, 1, 1, 0, stream, &parameter, NULL));
}
