/* The merge as a CUDA kernel. It rounds exactly as ost_convert_all does. */
#include "training/merge.h"

#include "device/kernels.h"

#define TEXT(...) #__VA_ARGS__
#define EXPANDED_TEXT(...) TEXT(__VA_ARGS__)

/* Compiled both here and for the device. */
// clang-format off
#define SHARED_DECLARATIONS                                     \
    enum { THREADS = 256, EACH = 8, TILE = THREADS * EACH };    \
    enum { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };               \
    typedef struct {                                            \
        char *master, *known;                                   \
        const char *weights;                                    \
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
        Type weights[EACH], known[EACH];
        _Pragma("unroll")
        for (unsigned i = 0; i < EACH; i++) {
            const unsigned long long at = first + i * THREADS;
            if (at < merge.count) {
                weights[i].word = ((const Narrow *)merge.weights)[at];
                known[i].word = ((const Narrow *)merge.known)[at];
            }
        }
        _Pragma("unroll")
        for (unsigned i = 0; i < EACH; i++) {
            const unsigned long long at = first + i * THREADS;
            if (at < merge.count && weights[i].bits != known[i].bits) {
                Master master;
                master.word = ((const Wide *)merge.master)[at];
                take(master, weights[i]);
                ((Wide *)merge.master)[at] = master.word;
                ((Narrow *)merge.known)[at] = weights[i].word;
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

static const ost_cuda_kernel MERGE = {ost_merge_kernel_source, "orthostrat_merge"};

ost_status ost_merge_prepare(int32_t device, ost_error *error)
{
    return ost_cuda_prepare_kernel(device, &MERGE, error);
}

ost_status ost_merge_launch(int32_t device, const ost_merge *merge, void *stream, ost_error *error)
{
    static const unsigned KINDS[OST_TYPE_COUNT] = {[OST_FLOAT16] = FLOAT16,
                                                   [OST_BFLOAT16] = BFLOAT16,
                                                   [OST_FLOAT32] = FLOAT32,
                                                   [OST_FLOAT64] = FLOAT64};
    device_merge given = {
        merge->master,     merge->known, merge->weights, merge->count, KINDS[merge->master_type],
        KINDS[merge->type]};
    const unsigned blocks = (unsigned)((merge->count + TILE - 1) / TILE);
    return ost_cuda_launch_kernel(device, &MERGE, blocks, THREADS, &given, stream, error);
}
