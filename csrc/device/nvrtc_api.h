/* The part of NVRTC that we call, all of it in CUDA 11.2. A test compiles it against nvrtc.h. */
#ifndef OST_DEVICE_NVRTC_API_H
#define OST_DEVICE_NVRTC_API_H

#include <stddef.h>

#ifndef __NVRTC_H__
typedef unsigned nvrtcResult;
typedef struct _nvrtcProgram *nvrtcProgram; // NOLINT(bugprone-reserved-identifier): NVIDIA's
#endif

enum { OST_NVRTC_SUCCESS = 0 };

// clang-format off
#define OST_NVRTC_FUNCTIONS(X)                                                      \
    X(const char *, nvrtcGetErrorString, (nvrtcResult))                             \
    X(nvrtcResult, nvrtcVersion, (int *, int *))                                    \
    X(nvrtcResult, nvrtcGetNumSupportedArchs, (int *))                              \
    X(nvrtcResult, nvrtcGetSupportedArchs, (int *))                                 \
    X(nvrtcResult, nvrtcCreateProgram,                                              \
      (nvrtcProgram *, const char *, const char *, int, const char *const *,        \
       const char *const *))                                                        \
    X(nvrtcResult, nvrtcDestroyProgram, (nvrtcProgram *))                           \
    X(nvrtcResult, nvrtcCompileProgram, (nvrtcProgram, int, const char *const *))   \
    X(nvrtcResult, nvrtcGetProgramLogSize, (nvrtcProgram, size_t *))                \
    X(nvrtcResult, nvrtcGetProgramLog, (nvrtcProgram, char *))                      \
    X(nvrtcResult, nvrtcGetCUBINSize, (nvrtcProgram, size_t *))                     \
    X(nvrtcResult, nvrtcGetCUBIN, (nvrtcProgram, char *))                           \
    X(nvrtcResult, nvrtcGetPTXSize, (nvrtcProgram, size_t *))                       \
    X(nvrtcResult, nvrtcGetPTX, (nvrtcProgram, char *))
// clang-format on

#endif
