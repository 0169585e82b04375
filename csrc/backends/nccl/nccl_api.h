/* The part of NCCL's API that we call. A test compiles it against the real nccl.h. */
#ifndef OST_BACKENDS_NCCL_NCCL_API_H
#define OST_BACKENDS_NCCL_NCCL_API_H

#include <limits.h>

#include "device/driver_api.h"

/* ncclConfig_t as of the version below. A library reads as much of it as both sides know. */
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, cgaClusterSize, minCTAs, maxCTAs;
    const char *netName;
    int splitShare, trafficClass;
    const char *commName;
    int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched;
    int graphUsageMode, numRmaCtx, maxP2pPeers, graphStreamOrdering;
    int launchOrderImplicit, numRmaSig, rmaEagerInit, hostCftMode, nvlsHostMode;
} ost_nccl_config;

#define OST_NCCL_CONFIG_MAGIC 0xcafebeefU
#define OST_NCCL_CONFIG_UNSET INT_MIN

#ifndef NCCL_VERSION_CODE
typedef unsigned ncclResult_t, ncclDataType_t, ncclRedOp_t, ncclScalarResidence_t;
typedef struct ncclComm *ncclComm_t;
typedef ost_nccl_config ncclConfig_t;
typedef struct {
    char internal[128];
} ncclUniqueId;
#endif

enum { OST_NCCL_CONFIG_VERSION = 23207, OST_NCCL_OLDEST_VERSION = 21403 };
enum {
    OST_NCCL_SUCCESS = 0,
    OST_NCCL_SYSTEM_ERROR = 2,
    OST_NCCL_REMOTE_ERROR = 6,
    OST_NCCL_IN_PROGRESS = 7
};
enum { OST_NCCL_SUM, OST_NCCL_PROD, OST_NCCL_MAX, OST_NCCL_MIN, OST_NCCL_AVG };
enum { OST_NCCL_SCALAR_ON_HOST = 1 };

enum {
    OST_NCCL_INT8,
    OST_NCCL_UINT8,
    OST_NCCL_INT32,
    OST_NCCL_UINT32,
    OST_NCCL_INT64,
    OST_NCCL_UINT64,
    OST_NCCL_FLOAT16,
    OST_NCCL_FLOAT32,
    OST_NCCL_FLOAT64,
    OST_NCCL_BFLOAT16,
    OST_NCCL_FLOAT8_E4M3, /* these two from 2.24 on */
    OST_NCCL_FLOAT8_E5M2,
};

// clang-format off
#define OST_NCCL_FUNCTIONS(X)                                                                      \
    X(ncclResult_t, ncclGetVersion, (int *))                                                       \
    X(const char *, ncclGetErrorString, (ncclResult_t))                                            \
    X(const char *, ncclGetLastError, (ncclComm_t))                                                \
    X(ncclResult_t, ncclGetUniqueId, (ncclUniqueId *))                                             \
    X(ncclResult_t, ncclCommInitRankConfig, (ncclComm_t *, int, ncclUniqueId, int, ncclConfig_t *))\
    X(ncclResult_t, ncclCommGetAsyncError, (ncclComm_t, ncclResult_t *))                           \
    X(ncclResult_t, ncclCommCount, (ncclComm_t, int *))                                            \
    X(ncclResult_t, ncclCommDestroy, (ncclComm_t))                                                 \
    X(ncclResult_t, ncclCommAbort, (ncclComm_t))                                                   \
    X(ncclResult_t, ncclRedOpCreatePreMulSum,                                                      \
      (ncclRedOp_t *, void *, ncclDataType_t, ncclScalarResidence_t, ncclComm_t))                  \
    X(ncclResult_t, ncclRedOpDestroy, (ncclRedOp_t, ncclComm_t))                                   \
    X(ncclResult_t, ncclGroupStart, (void))                                                        \
    X(ncclResult_t, ncclGroupEnd, (void))                                                          \
    X(ncclResult_t, ncclAllReduce,                                                                 \
      (const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream))           \
    X(ncclResult_t, ncclBroadcast,                                                                 \
      (const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, CUstream))                   \
    X(ncclResult_t, ncclReduce,                                                                    \
      (const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, int, ncclComm_t, CUstream))      \
    X(ncclResult_t, ncclAllGather,                                                                 \
      (const void *, void *, size_t, ncclDataType_t, ncclComm_t, CUstream))                        \
    X(ncclResult_t, ncclReduceScatter,                                                             \
      (const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream))           \
    X(ncclResult_t, ncclSend, (const void *, size_t, ncclDataType_t, int, ncclComm_t, CUstream))   \
    X(ncclResult_t, ncclRecv, (void *, size_t, ncclDataType_t, int, ncclComm_t, CUstream))

/* From 2.28.3 on. */
#define OST_NCCL_TRANSFER_FUNCTIONS(X)                                                             \
    X(ncclResult_t, ncclAlltoAll,                                                                  \
      (const void *, void *, size_t, ncclDataType_t, ncclComm_t, CUstream))                        \
    X(ncclResult_t, ncclGather,                                                                    \
      (const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, CUstream))                   \
    X(ncclResult_t, ncclScatter,                                                                   \
      (const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, CUstream))

/* Each is NULL if the library lacks it. */
#define OST_NCCL_OPTIONAL_FUNCTIONS(X)                                                             \
    X(ncclResult_t, ncclMemAlloc, (void **, size_t)) /* these four from 2.19 on */                 \
    X(ncclResult_t, ncclMemFree, (void *))                                                         \
    X(ncclResult_t, ncclCommRegister, (ncclComm_t, void *, size_t, void **))                       \
    X(ncclResult_t, ncclCommDeregister, (ncclComm_t, void *))                                      \
    X(ncclResult_t, ncclCommInitRankScalable, /* from 2.23 on */                                   \
      (ncclComm_t *, int, int, int, ncclUniqueId *, ncclConfig_t *))                               \
    X(ncclResult_t, ncclCommRevoke, (ncclComm_t, int)) /* from 2.28.7 on */
// clang-format on

#endif
