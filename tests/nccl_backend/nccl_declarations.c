/* Compiles only if our declarations agree with NVIDIA's headers. */
#include <cuda.h>
#include <nccl.h>
#include <nvrtc.h>

#include "backends/nccl/nccl_api.h"
#include "device/nvrtc_api.h"

#define SAME_PROTOTYPE(result, name, parameters) \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), result parameters), #name);
OST_CUDA_FUNCTIONS(SAME_PROTOTYPE)
#if CUDA_VERSION >= 13000
OST_CUDA_GRAPH_FUNCTIONS(SAME_PROTOTYPE)
#endif
OST_NCCL_FUNCTIONS(SAME_PROTOTYPE)
OST_NCCL_TRANSFER_FUNCTIONS(SAME_PROTOTYPE)
#if NCCL_VERSION_CODE >= 22807
OST_NCCL_OPTIONAL_FUNCTIONS(SAME_PROTOTYPE)
#endif
OST_NVRTC_FUNCTIONS(SAME_PROTOTYPE)

#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours)
SAME(OST_CU_SUCCESS, CUDA_SUCCESS);
SAME(OST_CU_ERROR_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
SAME(OST_CU_ERROR_NOT_READY, CUDA_ERROR_NOT_READY);
SAME(OST_CU_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(OST_CU_CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME(OST_CU_MEMORYTYPE_HOST, CU_MEMORYTYPE_HOST);
SAME(OST_CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_DEVICE);
SAME(OST_CU_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING);
SAME(OST_CU_EVENT_DISABLE_TIMING, CU_EVENT_DISABLE_TIMING);
SAME(OST_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
SAME(OST_CU_STREAM_CAPTURE_STATUS_NONE, CU_STREAM_CAPTURE_STATUS_NONE);
SAME(OST_CU_STREAM_CAPTURE_MODE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(OST_CU_STREAM_CAPTURE_STATUS_ACTIVE, CU_STREAM_CAPTURE_STATUS_ACTIVE);
SAME(OST_CU_STREAM_ADD_CAPTURE_DEPENDENCIES, CU_STREAM_ADD_CAPTURE_DEPENDENCIES);
SAME(OST_CU_STREAM_SET_CAPTURE_DEPENDENCIES, CU_STREAM_SET_CAPTURE_DEPENDENCIES);
SAME(OST_CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_ALLOCATION_TYPE_PINNED);
SAME(OST_CU_MEM_LOCATION_TYPE_DEVICE, CU_MEM_LOCATION_TYPE_DEVICE);
SAME(OST_CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES,
     CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES);
SAME(OST_CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
SAME(OST_NCCL_SUCCESS, ncclSuccess);
SAME(OST_NCCL_SYSTEM_ERROR, ncclSystemError);
SAME(OST_NCCL_REMOTE_ERROR, ncclRemoteError);
SAME(OST_NCCL_IN_PROGRESS, ncclInProgress);
SAME(OST_NCCL_SUM, ncclSum);
SAME(OST_NCCL_PROD, ncclProd);
SAME(OST_NCCL_MAX, ncclMax);
SAME(OST_NCCL_MIN, ncclMin);
SAME(OST_NCCL_AVG, ncclAvg);
SAME(OST_NCCL_SCALAR_ON_HOST, ncclScalarHostImmediate);
SAME(OST_NCCL_INT8, ncclInt8);
SAME(OST_NCCL_UINT8, ncclUint8);
SAME(OST_NCCL_INT32, ncclInt32);
SAME(OST_NCCL_UINT32, ncclUint32);
SAME(OST_NCCL_INT64, ncclInt64);
SAME(OST_NCCL_UINT64, ncclUint64);
SAME(OST_NCCL_FLOAT16, ncclFloat16);
SAME(OST_NCCL_FLOAT32, ncclFloat32);
SAME(OST_NCCL_FLOAT64, ncclFloat64);
SAME(OST_NCCL_BFLOAT16, ncclBfloat16);
SAME(OST_NCCL_FLOAT8_E4M3, ncclFloat8e4m3);
SAME(OST_NCCL_FLOAT8_E5M2, ncclFloat8e5m2);
SAME(OST_NVRTC_SUCCESS, NVRTC_SUCCESS);

/* What the headers declare by themselves when NVIDIA's are absent. */
#define SAME_TYPE(ours, theirs) _Static_assert(__builtin_types_compatible_p(ours, theirs), #theirs)
SAME_TYPE(unsigned, CUresult);
SAME_TYPE(unsigned, CUdevice_attribute);
SAME_TYPE(unsigned, CUpointer_attribute);
SAME_TYPE(unsigned, CUstreamCaptureStatus);
SAME_TYPE(unsigned, CUstreamCaptureMode);
SAME_TYPE(int, CUdevice);
SAME_TYPE(unsigned long long, CUdeviceptr);
SAME_TYPE(unsigned, ncclResult_t);
SAME_TYPE(unsigned, ncclDataType_t);
SAME_TYPE(unsigned, ncclRedOp_t);
SAME_TYPE(unsigned, ncclScalarResidence_t);
SAME_TYPE(unsigned, nvrtcResult);
SAME_TYPE(unsigned, CUmemPool_attribute);
SAME_TYPE(uint64_t, cuuint64_t);
SAME(128, sizeof(ncclUniqueId));
SAME(8, sizeof(CUgraphEdgeData));
SAME(sizeof(ost_cuda_pool_properties), sizeof(CUmemPoolProps));
SAME(offsetof(ost_cuda_pool_properties, location.id), offsetof(CUmemPoolProps, location.id));

#define SAME_PLACE(name) SAME(offsetof(ost_cuda_copy_2d, name), offsetof(CUDA_MEMCPY2D, name))
SAME(sizeof(ost_cuda_copy_2d), sizeof(CUDA_MEMCPY2D));
SAME_PLACE(srcMemoryType);
SAME_PLACE(srcHost);
SAME_PLACE(srcPitch);
SAME_PLACE(dstMemoryType);
SAME_PLACE(dstDevice);
SAME_PLACE(dstPitch);
SAME_PLACE(WidthInBytes);
SAME_PLACE(Height);

#define SAME_FIELD(name)                                                 \
    SAME(offsetof(ost_nccl_config, name), offsetof(ncclConfig_t, name)); \
    SAME_TYPE(__typeof__(((ost_nccl_config *)0)->name), __typeof__(((ncclConfig_t *)0)->name))
SAME_FIELD(size);
SAME_FIELD(magic);
SAME_FIELD(version);
SAME_FIELD(blocking);
SAME_FIELD(cgaClusterSize);
SAME_FIELD(minCTAs);
SAME_FIELD(maxCTAs);
SAME_FIELD(netName);
SAME_FIELD(splitShare);
SAME_FIELD(trafficClass);
SAME_FIELD(commName);
SAME_FIELD(collnetEnable);
SAME_FIELD(CTAPolicy);
SAME_FIELD(shrinkShare);
SAME_FIELD(nvlsCTAs);
SAME_FIELD(nChannelsPerNetPeer);
SAME_FIELD(nvlinkCentricSched);
#if NCCL_VERSION_CODE >= 23007
SAME_FIELD(graphUsageMode);
SAME_FIELD(numRmaCtx);
SAME_FIELD(maxP2pPeers);
SAME_FIELD(graphStreamOrdering);
#endif
#if NCCL_VERSION_CODE >= 23200
SAME_FIELD(launchOrderImplicit);
SAME_FIELD(numRmaSig);
SAME_FIELD(rmaEagerInit);
SAME_FIELD(hostCftMode);
SAME_FIELD(nvlsHostMode);
#endif

/* These are no constant expressions. */
int main(void)
{
    const ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    return config.magic != OST_NCCL_CONFIG_MAGIC || config.maxCTAs != OST_NCCL_CONFIG_UNSET ||
           CU_STREAM_PER_THREAD != (CUstream)OST_CU_STREAM_PER_THREAD;
}
