/* A merge on a device. It rounds as moves do. */
#include "training/merge.h"

#include <stdlib.h>

#include "backends/nccl/compiler.h"
#include "backends/nccl/driver.h"
#include "backends/nccl/workspace.h"

#define TEXT(...) #__VA_ARGS__
#define EXPANDED_TEXT(...) TEXT(__VA_ARGS__)

/* Compiled both here and for the device. */
// clang-format off
#define SHARED_DECLARATIONS                                     \
    enum { THREADS = 256, EACH = 8, TILE = THREADS * EACH };    \
    enum { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };               \
    typedef struct {                                            \
        char *result;                                           \
        const char *master, *known, *weights;                   \
        unsigned long long count;                               \
        unsigned master_kind, kind;                             \
    } device_merge;

SHARED_DECLARATIONS

const char ost_merge_kernel_source[] = EXPANDED_TEXT(SHARED_DECLARATIONS) TEXT(
    union Half { ushort1 word; unsigned short bits; };
    union Bfloat { ushort1 word; unsigned short bits; };
    union Float { uint1 word; unsigned bits; float value; };
    union Double { uint2 word; unsigned long long bits; double value; };

    __device__ __forceinline__ float value_of(const Float &from) { return from.value; }
    __device__ __forceinline__ float value_of(const Bfloat &from)
    {
        return __uint_as_float((unsigned)from.bits << 16);
    }
    __device__ __forceinline__ float value_of(const Half &from)
    {
        float wide;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(from.bits));
        return wide;
    }

    __device__ __forceinline__ void assign(Float &to, float value) { to.value = value; }
    __device__ __forceinline__ void assign(Half &to, float value)
    {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
    }
    __device__ __forceinline__ void assign(Bfloat &to, float value)
    {
        const unsigned bits = __float_as_uint(value);
        to.bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }

    template <class Type> __device__ __forceinline__ void take(Type &master, const Type &weight)
    {
        master.bits = weight.bits;
    }
    template <class Master, class Type>
    __device__ __forceinline__ void take(Master &master, const Type &weight)
    {
        Type rounded;
        assign(rounded, (float)master.value);
        if (rounded.bits != weight.bits)
            master.value = value_of(weight);
    }

    template <class Master, class Type>
    __device__ __forceinline__ void merge_tile(const device_merge &merge)
    {
        using Wide = decltype(Master::word);
        using Narrow = decltype(Type::word);
        const unsigned long long first = (unsigned long long)blockIdx.x * TILE + threadIdx.x;
        Master masters[EACH];
        Type weights[EACH], known[EACH];
        _Pragma("unroll")
        for (unsigned i = 0; i < EACH; i++) {
            const unsigned long long at = first + i * THREADS;
            if (at < merge.count) {
                masters[i].word = ((const Wide *)merge.master)[at];
                weights[i].word = ((const Narrow *)merge.weights)[at];
                known[i].word = ((const Narrow *)merge.known)[at];
            }
        }
        _Pragma("unroll")
        for (unsigned i = 0; i < EACH; i++) {
            const unsigned long long at = first + i * THREADS;
            if (at < merge.count) {
                if (weights[i].bits != known[i].bits)
                    take(masters[i], weights[i]);
                ((Wide *)merge.result)[at] = masters[i].word;
            }
        }
    }

    template <class Type> __device__ __forceinline__ void merge_into(const device_merge &merge)
    {
        if (merge.master_kind == merge.kind)
            merge_tile<Type, Type>(merge);
        else if (merge.master_kind == FLOAT32)
            merge_tile<Float, Type>(merge);
        else
            merge_tile<Double, Type>(merge);
    }

    extern "C" __global__ void __launch_bounds__(THREADS) orthostrat_merge(const device_merge merge)
    {
        switch (merge.kind) {
        case FLOAT16: return merge_into<Half>(merge);
        case BFLOAT16: return merge_into<Bfloat>(merge);
        case FLOAT32: return merge_into<Float>(merge);
        case FLOAT64: return merge_tile<Double, Double>(merge);
        }
    }
);
// clang-format on

/* The list only grows. */
typedef struct loaded {
    const struct loaded *next;
    int32_t device;
    CUfunction kernel;
} loaded;

static const loaded *all_loaded;

static const loaded *find_loaded(int32_t device)
{
    const loaded *each = all_loaded;
    while (each && each->device != device)
        each = each->next;
    return each;
}

/* Needs the context. */
static ost_status load(loaded *fresh, ost_error *error)
{
    CUdevice handle;
    int version[2];
    OST_TRY(OST_CUDA(error, cuDeviceGet, &handle, fresh->device));
    for (unsigned i = 0; i < 2; i++)
        OST_TRY(OST_CUDA(error, cuDeviceGetAttribute, &version[i],
                         i ? OST_CU_CAPABILITY_MINOR : OST_CU_CAPABILITY_MAJOR, handle));
    ost_nvrtc_output output;
    OST_TRY(
        ost_nvrtc_compile(ost_merge_kernel_source, version[0] * 10 + version[1], &output, error));
    CUmodule module;
    ost_status status = OST_CUDA(error, cuModuleLoadData, &module, output.image);
    if (status == OST_OK)
        status = OST_CUDA(error, cuModuleGetFunction, &fresh->kernel, module, "orthostrat_merge");
    ost_nvrtc_output_free(&output);
    return status;
}

ost_status ost_merge_prepare(int32_t device, ost_error *error)
{
    CUcontext context;
    if (find_loaded(device))
        return OST_OK;
    OST_TRY(ost_cuda_context(device, &context, error));
    loaded *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return ost_fail_memory(error);
    *fresh = (loaded){.next = all_loaded, .device = device};
    CUcontext previous = ost_cuda_enter(context);
    const CUstreamCaptureMode mode = ost_cuda_begin_relaxed();
    const ost_status status = load(fresh, error);
    ost_cuda_end_relaxed(mode);
    ost_cuda_leave(context, previous);
    if (status == OST_OK)
        all_loaded = fresh;
    else
        free(fresh);
    return status;
}

static ost_status launch(int32_t device, device_merge *given, void *stream, ost_error *error)
{
    CUcontext context;
    OST_TRY(ost_cuda_context(device, &context, error));
    CUcontext previous = ost_cuda_enter(context);
    const ost_status status = OST_CUDA(error, cuLaunchKernel, find_loaded(device)->kernel,
                                       (unsigned)((given->count + TILE - 1) / TILE), 1, 1, THREADS,
                                       1, 1, 0, stream, (void *[]){given}, NULL);
    ost_cuda_leave(context, previous);
    return status;
}

/* Like a move, a launch reads one allocation and writes another, which the tests can check for
 * races. So the three inputs pass through the room. */
ost_status ost_merge_launch(int32_t device, const ost_merge *merge, char *room, size_t room_bytes,
                            void *stream, ost_error *error)
{
    static const unsigned KINDS[OST_TYPE_COUNT] = {[OST_FLOAT16] = FLOAT16,
                                                   [OST_BFLOAT16] = BFLOAT16,
                                                   [OST_FLOAT32] = FLOAT32,
                                                   [OST_FLOAT64] = FLOAT64};
    const ost_type type = merge->type, master_type = merge->master_type;
    const size_t size = ost_dtype_of(type).size, wide = ost_dtype_of(master_type).size;
    const size_t most = room_bytes / (wide + 2 * size) / EACH * EACH;
    char *known = room + most * wide, *weights = known + most * size;
    for (size_t at = 0; at < merge->count; at += most) {
        const size_t count = merge->count - at < most ? merge->count - at : most;
        char *master = merge->master + at * wide;
        const ost_move moves[] = {{room, master, count, master_type, master_type},
                                  {known, merge->known + at * size, count, type, type},
                                  {weights, merge->weights + at * size, count, type, type}};
        device_merge given = {master, room, known, weights, count, KINDS[master_type], KINDS[type]};
        OST_TRY(ost_cuda_move_all(device, moves, OST_LENGTH(moves), 1, stream, error));
        OST_TRY(launch(device, &given, stream, error));
    }
    const ost_move last = {merge->known, merge->weights, merge->count, type, type};
    return ost_cuda_move_all(device, &last, 1, 1, stream, error);
}
