/* Modules, which are never unloaded, and the launch of their kernels. */
#include "driver.h"
#include "ptx.h"

#include <elf.h>

enum { MAX_THREADS = 1024 };

typedef struct {
    ptx_module kernels;
    void *library; /* in their place, if the stand-in NVRTC made the image */
    int device;
} loaded_module;

typedef struct {
    const ptx_kernel *kernel;
    const void *on_host; /* in its place */
    const char *name;
    int device;
} loaded_function;

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    DRIVER_CALL;
    STANDIN_TRY(context_require(__func__, -1));
    STANDIN_TRY(capture_forbid_unsafe(__func__));
    ptx_module kernels = {0};
    void *library = NULL;
    if (host_image_is(image)) {
        STANDIN_TRY(host_image_load(image, &library));
    } else if (strncmp(image, ELFMAG, SELFMAG) == 0) {
        return standin_refuse(CUDA_ERROR_INVALID_IMAGE, "%s: cannot run a real cubin", __func__);
    } else if (!ptx_parse(image, &kernels)) {
        free(kernels.items);
        return CUDA_ERROR_INVALID_PTX;
    }
    loaded_module *fresh = standin_alloc(sizeof *fresh);
    *fresh = (loaded_module){kernels, library, standin_current_device()};
    *module = standin_handle_new(STANDIN_MODULE, fresh);
    return CUDA_SUCCESS;
}

/* A driver that loads lazily does so here. */
CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
    DRIVER_CALL;
    const loaded_module *module = standin_handle_find(STANDIN_MODULE, hmod);
    if (!module)
        return standin_refuse(CUDA_ERROR_INVALID_HANDLE, "%s: %p is not a module", __func__,
                              (void *)hmod);
    STANDIN_TRY(context_require(__func__, module->device));
    STANDIN_TRY(capture_forbid_unsafe(__func__));
    loaded_function found = {.device = module->device};
    STANDIN_EACH (kernel, module->kernels)
        if (strcmp(kernel->name, name) == 0)
            found.kernel = kernel;
    if (module->library)
        found.on_host = host_kernel_find(module->library, name);
    if (!found.kernel && !found.on_host)
        return CUDA_ERROR_NOT_FOUND;
    found.name = memcpy(standin_alloc(strlen(name) + 1), name, strlen(name) + 1);
    loaded_function *fresh = standin_alloc(sizeof *fresh);
    *fresh = found;
    *hfunc = standin_handle_new(STANDIN_FUNCTION, fresh);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned int gridDimX, unsigned int gridDimY,
                        unsigned int gridDimZ, unsigned int blockDimX, unsigned int blockDimY,
                        unsigned int blockDimZ, unsigned int sharedMemBytes, CUstream hStream,
                        void **kernelParams, void **extra)
{
    DRIVER_CALL;
    const loaded_function *function = standin_handle_find(STANDIN_FUNCTION, f);
    if (!function)
        return standin_refuse(CUDA_ERROR_INVALID_HANDLE, "%s: %p is not a function", __func__,
                              (void *)f);
    stream *queue;
    STANDIN_TRY(context_require(__func__, function->device));
    STANDIN_TRY(stream_find(__func__, hStream, &queue));
    if (!gridDimX || gridDimX > INT32_MAX || !blockDimX || blockDimX > MAX_THREADS)
        return standin_refuse(CUDA_ERROR_INVALID_VALUE, "%s: cannot run %u blocks of %u threads",
                              __func__, gridDimX, blockDimX);
    if (gridDimY != 1 || gridDimZ != 1 || blockDimY != 1 || blockDimZ != 1 || sharedMemBytes ||
        extra || !kernelParams)
        return standin_refuse(CUDA_ERROR_NOT_SUPPORTED, "%s: such a launch is not modelled",
                              __func__);
    if (function->on_host)
        return host_kernel_launch(function->name, function->on_host, gridDimX, blockDimX,
                                  kernelParams[0], queue);
    ptx_launch *launch = standin_alloc(sizeof *launch);
    launch->work.run = ptx_run;
    launch->kernel = function->kernel;
    memcpy(launch->initial, function->kernel->initial, sizeof launch->initial);
    launch->initial[THREAD_COUNT] = blockDimX;
    launch->initial[BLOCK_COUNT] = gridDimX;
    for (int i = 0; i < function->kernel->parameters; i++)
        memcpy(&launch->initial[FIRST_PARAMETER + i], kernelParams[i], sizeof(uint64_t));
    if (ptx_dry_run(launch))
        return stream_submit(__func__, queue, &launch->work, NULL);
    work_release(&launch->work);
    return CUDA_ERROR_ILLEGAL_ADDRESS;
}
