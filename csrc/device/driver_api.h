/* The part of the CUDA driver API that we call. A test compiles it against the real cuda.h. */
#ifndef OST_DEVICE_DRIVER_API_H
#define OST_DEVICE_DRIVER_API_H

#include <stddef.h>
#include <stdint.h>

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

/* CUmemPoolProps, with its names. */
typedef struct {
    unsigned allocType, handleTypes;
    struct {
        unsigned type;
        int id;
    } location;
    void *win32SecurityAttributes;
    unsigned char reserved[64];
} ost_cuda_pool_properties;

#ifndef CUDA_VERSION
typedef ost_cuda_pool_properties CUmemPoolProps;
typedef struct {
    unsigned char bytes[8];
} CUgraphEdgeData;
typedef uint64_t cuuint64_t;
typedef unsigned CUmemPool_attribute;
typedef struct CUmemPoolHandle_st *CUmemoryPool;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphNode_st *CUgraphNode;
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
    OST_CU_STREAM_CAPTURE_STATUS_ACTIVE = 1,
    OST_CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    OST_CU_STREAM_ADD_CAPTURE_DEPENDENCIES = 0,
    OST_CU_STREAM_SET_CAPTURE_DEPENDENCIES = 1,
    OST_CU_MEM_ALLOCATION_TYPE_PINNED = 1,
    OST_CU_MEM_LOCATION_TYPE_DEVICE = 1,
    OST_CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES = 3,
    OST_CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4,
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
    X(CUresult, cuMemPoolCreate, (CUmemoryPool *, const CUmemPoolProps *))          \
    X(CUresult, cuMemPoolSetAttribute, (CUmemoryPool, CUmemPool_attribute, void *)) \
    X(CUresult, cuMemAllocFromPoolAsync,                                            \
      (CUdeviceptr *, size_t, CUmemoryPool, CUstream))                              \
    X(CUresult, cuMemcpyHtoDAsync_v2, (CUdeviceptr, const void *, size_t, CUstream))\
    X(CUresult, cuMemcpyDtoHAsync_v2, (void *, CUdeviceptr, size_t, CUstream))      \
    X(CUresult, cuMemcpy2DAsync_v2, (const CUDA_MEMCPY2D *, CUstream))              \
    X(CUresult, cuStreamSynchronize, (CUstream))                                    \
    X(CUresult, cuMemFreeAsync, (CUdeviceptr, CUstream))                            \
    X(CUresult, cuMemcpyDtoDAsync_v2, (CUdeviceptr, CUdeviceptr, size_t, CUstream))

/* From CUDA 12.3 on. */
#define OST_CUDA_GRAPH_FUNCTIONS(X)                                                 \
    X(CUresult, cuStreamGetCaptureInfo_v3,                                          \
      (CUstream, CUstreamCaptureStatus *, cuuint64_t *, CUgraph *,                  \
       const CUgraphNode **, const CUgraphEdgeData **, size_t *))                   \
    X(CUresult, cuStreamUpdateCaptureDependencies_v2,                               \
      (CUstream, CUgraphNode *, const CUgraphEdgeData *, size_t, unsigned))
// clang-format on

#endif
