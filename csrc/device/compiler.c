#include "device/compiler.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/symbols.h"
#include "device/nvrtc_api.h"

typedef struct {
    OST_NVRTC_FUNCTIONS(OST_SYMBOL_FIELD)
} api_type;

static const ost_symbol SYMBOLS[] = {OST_NVRTC_FUNCTIONS(OST_SYMBOL_ROW)};
/* 12 comes first because its output suits the drivers of both 12 and 13, and older GPUs. */
static const char *const NAMES[] = {"libnvrtc.so.12", "libnvrtc.so.13", "libnvrtc.so.11.2",
                                    "libnvrtc.so"};

ost_nvrtc_library ost_nvrtc;
static api_type api;

/* A copy that is loaded already comes first, and a wheel's before the system's: the copy that we
 * load also serves a framework that is imported later. */
static void *open_library(const char *bundled, ost_error *error)
{
    ost_error_set(error, OST_ERR_BACKEND,
                  "cannot load NVRTC, which compiles the kernel that packs CUDA tensors; pip "
                  "install nvidia-cuda-nvrtc (nvidia-cuda-nvrtc-cu12 for CUDA 12), or put a "
                  "toolkit's libraries on LD_LIBRARY_PATH. Tried:\n  a copy that is loaded "
                  "already: there is none%s",
                  *bundled ? "" : "\n  a wheel on Python's path: there is none");
    void *library = NULL;
    for (size_t i = 0; !library && i < OST_LENGTH(NAMES); i++)
        library = dlopen(NAMES[i], RTLD_NOW | RTLD_NOLOAD);
    if (!library && *bundled)
        library = ost_library_open(bundled, error);
    for (size_t i = 0; !library && i < OST_LENGTH(NAMES); i++)
        library = ost_library_open(NAMES[i], error);
    return library;
}

/* NVRTC asks for this library by its bare name, and a wheel's folder is not searched. If it is not
 * beside NVRTC the system may have it; if not, the log of a compilation says so. */
static void preload_builtins(void)
{
    const char *slash = strrchr(ost_nvrtc.path, '/');
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*slibnvrtc-builtins.so.%d.%d",
             slash ? (int)(slash + 1 - ost_nvrtc.path) : 0, ost_nvrtc.path, ost_nvrtc.major,
             ost_nvrtc.minor);
    dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

ost_status ost_nvrtc_load(const char *bundled, ost_error *error)
{
    if (ost_nvrtc.path)
        return OST_OK;
    void *library = open_library(bundled, error);
    if (!library)
        return OST_ERR_BACKEND;
    const struct link_map *file;
    dlinfo(library, RTLD_DI_LINKMAP, &file);
    const char *missing = ost_symbols_resolve(library, SYMBOLS, OST_LENGTH(SYMBOLS), &api);
    if (missing)
        return ost_fail(error, OST_ERR_BACKEND,
                        "%s is not NVRTC 11.2 or later: it lacks %s; install a newer one",
                        file->l_name, missing);
    api.nvrtcVersion(&ost_nvrtc.major, &ost_nvrtc.minor);
    ost_nvrtc.path = file->l_name;
    preload_builtins();
    return OST_OK;
}

static ost_status check(nvrtcResult result, const char *function, ost_error *error)
{
    if (result == OST_NVRTC_SUCCESS)
        return OST_OK;
    return ost_fail(error, OST_ERR_BACKEND, "%s failed with %s in NVRTC %d.%d (%s)", function,
                    api.nvrtcGetErrorString(result), ost_nvrtc.major, ost_nvrtc.minor,
                    ost_nvrtc.path);
}

#define NVRTC(error, function, ...) check(api.function(__VA_ARGS__), #function, error)

/* The newest architecture that NVRTC knows and that is no newer than the GPU. */
static ost_status choose_target(int capability, int *target, ost_error *error)
{
    int count = 0;
    OST_TRY(NVRTC(error, nvrtcGetNumSupportedArchs, &count));
    int *known = calloc((size_t)count, sizeof *known);
    if (!known)
        return ost_fail_memory(error);
    const ost_status status = NVRTC(error, nvrtcGetSupportedArchs, known);
    *target = 0;
    for (int i = 0; i < count; i++)
        if (known[i] <= capability && known[i] > *target)
            *target = known[i];
    free(known);
    if (status != OST_OK || *target)
        return status;
    return ost_fail(error, OST_ERR_BACKEND,
                    "NVRTC %d.%d (%s) no longer supports GPUs of compute capability %d.%d; install "
                    "an older one, such as nvidia-cuda-nvrtc-cu12",
                    ost_nvrtc.major, ost_nvrtc.minor, ost_nvrtc.path, capability / 10,
                    capability % 10);
}

static ost_status fetch_log(nvrtcProgram program, ost_nvrtc_output *output, ost_error *error)
{
    size_t bytes = 0;
    OST_TRY(NVRTC(error, nvrtcGetProgramLogSize, program, &bytes));
    if (!(output->log = calloc(bytes + 1, 1)))
        return ost_fail_memory(error);
    return NVRTC(error, nvrtcGetProgramLog, program, output->log);
}

/* A driver refuses PTX from any newer NVRTC, but takes a cubin from any of its major version. A
 * driver for a GPU that NVRTC does not know is the newer of the two, so PTX is safe there. */
static ost_status compile(nvrtcProgram program, int capability, ost_nvrtc_output *output,
                          ost_error *error)
{
    int target;
    OST_TRY(choose_target(capability, &target, error));
    const bool is_cubin = target == capability;
    char architecture[48];
    snprintf(architecture, sizeof architecture, "--gpu-architecture=%s_%d",
             is_cubin ? "sm" : "compute", target);
    const char *const options[] = {architecture, "--std=c++17", "--ftz=false", "--prec-div=true",
                                   "--fmad=false"};
    const nvrtcResult result = api.nvrtcCompileProgram(program, OST_LENGTH(options), options);
    OST_TRY(fetch_log(program, output, error));
    if (check(result, "nvrtcCompileProgram", error) != OST_OK) {
        ost_error_append(error, ":\n%s", output->log);
        return OST_ERR_BACKEND;
    }
    OST_TRY(is_cubin ? NVRTC(error, nvrtcGetCUBINSize, program, &output->bytes)
                     : NVRTC(error, nvrtcGetPTXSize, program, &output->bytes));
    if (!(output->image = malloc(output->bytes)))
        return ost_fail_memory(error);
    return is_cubin ? NVRTC(error, nvrtcGetCUBIN, program, output->image)
                    : NVRTC(error, nvrtcGetPTX, program, output->image);
}

ost_status ost_nvrtc_compile(const char *source, int capability, ost_nvrtc_output *output,
                             ost_error *error)
{
    *output = (ost_nvrtc_output){0};
    nvrtcProgram program;
    OST_TRY(NVRTC(error, nvrtcCreateProgram, &program, source, "orthostrat.cu", 0, NULL, NULL));
    const ost_status status = compile(program, capability, output, error);
    api.nvrtcDestroyProgram(&program);
    if (status != OST_OK)
        ost_nvrtc_output_free(output);
    return status;
}

void ost_nvrtc_output_free(ost_nvrtc_output *output)
{
    free(output->image);
    free(output->log);
    *output = (ost_nvrtc_output){0};
}
