/* The part of the CUDA driver API that we call. A test compiles it against the real cuda.h. */
#ifndef OST_DEVICE_DRIVER_API_H
#define OST_DEVICE_DRIVER_API_H

#include <stddef.h>

/* CUDA_MEMCPY2D, with its names. */
typedef struct {
    size_t srcXInBytes, srcY;
    unsigned srcMemoryType;
    const void *srcHost;
    unsigned long long srcDevice;
    struct CUarray_st *srcArray;
    size_t srcPitch, dstXInBytes, dstY;
    unsigned dstMemoryType;
    void *dstHost;
    unsigned long long dstDevice;
    struct CUarray_st *dstArray;
    size_t dstPitch, WidthInBytes, Height;
} ost_cuda_copy_2d;

#ifndef CUDA_VERSION
typedef ost_cuda_copy_2d CUDA_MEMCPY2D;
typedef unsigned CUresult, CUdevice_attribute, CUpointer_attribute;
typedef unsigned CUstreamCaptureStatus, CUstreamCaptureMode;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
#endif

enum {
    OST_CU_SUCCESS = 0,
    OST_CU_ERROR_OUT_OF_MEMORY = 2,
    OST_CU_ERROR_NOT_READY = 600,
    OST_CU_CAPABILITY_MAJOR = 75,
    OST_CU_CAPABILITY_MINOR = 76,
    OST_CU_MEMORYTYPE_HOST = 1,
    OST_CU_MEMORYTYPE_DEVICE = 2,
    OST_CU_STREAM_NON_BLOCKING = 1,
    OST_CU_STREAM_PER_THREAD = 2, /* a stream handle */
    OST_CU_EVENT_DISABLE_TIMING = 2,
    OST_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    OST_CU_STREAM_CAPTURE_STATUS_NONE = 0,
    OST_CU_STREAM_CAPTURE_MODE_RELAXED = 2,
};

/* Where a name has a suffix, the library's unsuffixed symbol is an older, different ABI. */
// clang-format off
#define OST_CUDA_FUNCTIONS(X)                                                       \
    X(CUresult, cuInit, (unsigned))                                                 \
    X(CUresult, cuGetErrorString, (CUresult, const char **))                        \
    X(CUresult, cuDriverGetVersion, (int *))                                        \
    X(CUresult, cuDeviceGetCount, (int *))                                          \
    X(CUresult, cuDeviceGet, (CUdevice *, int))                                     \
    X(CUresult, cuDeviceGetAttribute, (int *, CUdevice_attribute, CUdevice))        \
    X(CUresult, cuDevicePrimaryCtxRetain, (CUcontext *, CUdevice))                  \
    X(CUresult, cuCtxGetCurrent, (CUcontext *))                                     \
    X(CUresult, cuCtxSetCurrent, (CUcontext))                                       \
    X(CUresult, cuCtxGetDevice, (CUdevice *))                                       \
    X(CUresult, cuCtxGetStreamPriorityRange, (int *, int *))                        \
    X(CUresult, cuCtxSynchronize, (void))                                           \
    X(CUresult, cuPointerGetAttribute, (void *, CUpointer_attribute, CUdeviceptr))  \
    X(CUresult, cuStreamCreateWithPriority, (CUstream *, unsigned, int))            \
    X(CUresult, cuStreamDestroy_v2, (CUstream))                                     \
    X(CUresult, cuStreamWaitEvent, (CUstream, CUevent, unsigned))                   \
    X(CUresult, cuStreamIsCapturing, (CUstream, CUstreamCaptureStatus *))           \
    X(CUresult, cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *))         \
    X(CUresult, cuEventCreate, (CUevent *, unsigned))                               \
    X(CUresult, cuEventRecord, (CUevent, CUstream))                                 \
    X(CUresult, cuEventQuery, (CUevent))                                            \
    X(CUresult, cuEventDestroy_v2, (CUevent))                                       \
    X(CUresult, cuModuleLoadData, (CUmodule *, const void *))                       \
    X(CUresult, cuModuleGetFunction, (CUfunction *, CUmodule, const char *))        \
    X(CUresult, cuLaunchKernel,                                                     \
      (CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
       unsigned, CUstream, void **, void **))                                       \
    X(CUresult, cuMemAlloc_v2, (CUdeviceptr *, size_t))                             \
    X(CUresult, cuMemAllocHost_v2, (void **, size_t))                               \
    X(CUresult, cuMemFree_v2, (CUdeviceptr))                                        \
    X(CUresult, cuMemAllocAsync, (CUdeviceptr *, size_t, CUstream))                 \
    X(CUresult, cuMemcpyHtoDAsync_v2, (CUdeviceptr, const void *, size_t, CUstream))\
    X(CUresult, cuMemcpyDtoHAsync_v2, (void *, CUdeviceptr, size_t, CUstream))      \
    X(CUresult, cuMemcpy2DAsync_v2, (const CUDA_MEMCPY2D *, CUstream))              \
    X(CUresult, cuStreamSynchronize, (CUstream))                                    \
    X(CUresult, cuMemFreeAsync, (CUdeviceptr, CUstream))                            \
    X(CUresult, cuMemcpyDtoDAsync_v2, (CUdeviceptr, CUdeviceptr, size_t, CUstream))
// clang-format on

#endif
