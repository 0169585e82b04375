/* NVRTC, which compiles CUDA C++ at run time. It needs no driver. Nothing here is thread-safe. */
#ifndef OST_DEVICE_COMPILER_H
#define OST_DEVICE_COMPILER_H

#include "base/error.h"

typedef struct {
    const char *path; /* NULL until it is loaded */
    int major, minor;
} ost_nvrtc_library;

extern ost_nvrtc_library ost_nvrtc;

/* Takes the copy that is in the process already, else `bundled` if that is not empty, else the
 * system's. It does nothing once it has succeeded. */
OST_CHECKED ost_status ost_nvrtc_load(const char *bundled, ost_error *error);

typedef struct {
    char *image; /* for cuModuleLoadData */
    size_t bytes;
    char *log; /* the warnings */
} ost_nvrtc_output;

/* Compiles with IEEE arithmetic for a compute capability, 90 for 9.0. The image is a cubin or, for
 * a GPU that NVRTC does not know, PTX. NVRTC must be loaded. A failure leaves nothing to free. */
OST_CHECKED ost_status ost_nvrtc_compile(const char *source, int capability,
                                         ost_nvrtc_output *output, ost_error *error);
void ost_nvrtc_output_free(ost_nvrtc_output *output);

#endif
