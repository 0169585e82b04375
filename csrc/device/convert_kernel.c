/* Conversions are cut into tiles of equal bytes, and each block does one tile. Their descriptions
 * are the kernel's parameter, so a launch copies nothing and a CUDA graph can keep it. */
#include "device/convert_kernel.h"

#include "device/compiler.h"
#include "device/kernels.h"

#define TEXT(...) #__VA_ARGS__
#define EXPANDED_TEXT(...) TEXT(__VA_ARGS__)

/* Compiled both here and for the device. */
// clang-format off
#define SHARED_DECLARATIONS                                                             \
    enum {                                                                              \
        THREADS = 256,                                                                  \
        PACK_BYTES = 16, /* the widest load or store */                                 \
        IN_FLIGHT = 4,   /* the loads that a thread issues before it waits for one */   \
        TILE_BYTES = THREADS * PACK_BYTES * IN_FLIGHT, /* of the wider type */          \
        MOST_CONVERSIONS = 127,                                                         \
    };                                                                                  \
    enum { BITS8, BITS16, BITS32, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };                \
    typedef struct {                                                                    \
        char *to;                                                                       \
        const char *from; /* may be null for bits */                                    \
        unsigned long long count;                                                       \
        unsigned first_block;                                                           \
        unsigned short to_kind, from_kind; /* the same bits, or any two floats */       \
    } tiled_conversion;                                                                 \
    typedef struct {                                                                    \
        unsigned count;                                                                 \
        int divisor;                                                                    \
        float reciprocal; /* if it is exact, else 0 */                                  \
        tiled_conversion conversions[MOST_CONVERSIONS];                                 \
    } conversion_batch;

SHARED_DECLARATIONS

const char ost_convert_kernel_source[] = EXPANDED_TEXT(SHARED_DECLARATIONS) TEXT(
    struct Half { unsigned short bits; };
    struct Bfloat { unsigned short bits; };

    __device__ __forceinline__ double widen(double value) { return value; }
    __device__ __forceinline__ float widen(float value) { return value; }
    __device__ __forceinline__ float widen(Bfloat value)
    {
        return __uint_as_float((unsigned)value.bits << 16);
    }
    __device__ __forceinline__ float widen(Half value)
    {
        float wide;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
        return wide;
    }

    /* A double reaches the last three as a float. */
    __device__ __forceinline__ void narrow(double &to, double value) { to = value; }
    __device__ __forceinline__ void narrow(float &to, float value) { to = value; }
    __device__ __forceinline__ void narrow(Half &to, float value)
    {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
    }
    /* GPUs before 8.0 have no instruction for it. Rounding a NaN could carry into the sign. */
    __device__ __forceinline__ void narrow(Bfloat &to, float value)
    {
        const unsigned bits = __float_as_uint(value);
        const unsigned rounded = bits + 0x7fff + (bits >> 16 & 1);
        to.bits = (unsigned short)((value != value ? bits | 0x400000 : rounded) >> 16);
    }

    struct Copy {
        template <class Bits> __device__ void operator()(Bits &to, Bits from) const { to = from; }
    };
    struct Convert {
        int divisor;
        float reciprocal;
        template <class To, class From> __device__ void operator()(To &to, From from) const
        {
            using Wider = decltype(widen(to) + widen(from));
            const Wider value = widen(from);
            narrow(to, reciprocal ? value * reciprocal : value / (Wider)divisor);
        }
    };

    /* What one instruction loads or stores. */
    template <int Bytes> struct Word;
    template <> struct Word<1> { using Type = uchar1; };
    template <> struct Word<2> { using Type = ushort1; };
    template <> struct Word<4> { using Type = uint1; };
    template <> struct Word<8> { using Type = uint2; };
    template <> struct Word<16> { using Type = uint4; };

    /* The block does `count` packs of `Lanes` elements, and skips `gap` packs after `head`. */
    template <int Lanes, class To, class From, class Action>
    __device__ __forceinline__ void sweep(To *to, const From *from, bool zeros, unsigned count,
                                          unsigned head, unsigned gap, Action action)
    {
        using In = typename Word<Lanes * sizeof(From)>::Type;
        using Out = typename Word<Lanes * sizeof(To)>::Type;
        _Pragma("unroll 1")
        for (unsigned first = threadIdx.x; first < count; first += IN_FLIGHT * THREADS) {
            In loaded[IN_FLIGHT] = {};
            _Pragma("unroll")
            for (unsigned i = 0; i < IN_FLIGHT; i++) {
                const unsigned at = first + i * THREADS;
                if (at < count && !zeros)
                    loaded[i] = ((const In *)from)[at < head ? at : at + gap];
            }
            const unsigned end = first + IN_FLIGHT * THREADS;
            /* Unrolling this would triple the time to compile, which every process spends. An
             * index would put `loaded` in memory, so its registers move up instead. */
            _Pragma("unroll 1")
            for (unsigned at = first; at < count && at < end; at += THREADS) {
                union { In word; From lanes[Lanes]; } given;
                union { Out word; To lanes[Lanes]; } made;
                given.word = loaded[0];
                _Pragma("unroll")
                for (unsigned i = 1; i < IN_FLIGHT; i++)
                    loaded[i - 1] = loaded[i];
                _Pragma("unroll")
                for (int lane = 0; lane < Lanes; lane++)
                    action(made.lanes[lane], given.lanes[lane]);
                ((Out *)to)[at < head ? at : at + gap] = made.word;
            }
        }
    }

    /* Uses packs where both sides reach a pack's boundary together, and single elements
     * elsewhere. */
    template <class To, class From, class Action>
    __device__ __forceinline__ void do_tile(const tiled_conversion &conversion, Action action)
    {
        constexpr unsigned WIDTH = sizeof(To) > sizeof(From) ? sizeof(To) : sizeof(From);
        constexpr unsigned LANES = PACK_BYTES / WIDTH, TILE = TILE_BYTES / WIDTH;
        const unsigned long long tile = blockIdx.x - conversion.first_block, start = tile * TILE;
        const unsigned long long left = conversion.count - start;
        const unsigned count = left < TILE ? (unsigned)left : TILE;
        const bool zeros = !conversion.from;
        To *to = (To *)conversion.to + start;
        const From *from = (const From *)(zeros ? conversion.to : conversion.from) + start;
        const unsigned skew = (unsigned long long)to / sizeof(To) % LANES;
        const unsigned head = (LANES - skew) % LANES;
        const bool together = (unsigned long long)from / sizeof(From) % LANES == skew;
        const unsigned packs = together && count > head ? (count - head) / LANES : 0;
        sweep<LANES>(to + head, from + head, zeros, packs, 0, 0, action);
        sweep<1>(to, from, zeros, count - packs * LANES, head, packs * LANES, action);
    }

    template <class To>
    __device__ __forceinline__ void convert_tile(const tiled_conversion &conversion,
                                                 Convert convert)
    {
        switch (conversion.from_kind) {
        case FLOAT16: return do_tile<To, Half>(conversion, convert);
        case BFLOAT16: return do_tile<To, Bfloat>(conversion, convert);
        case FLOAT32: return do_tile<To, float>(conversion, convert);
        case FLOAT64: return do_tile<To, double>(conversion, convert);
        }
    }

    extern "C" __global__ void __launch_bounds__(THREADS) orthostrat_convert(
        const conversion_batch batch)
    {
        unsigned low = 0, high = batch.count;
        while (high - low > 1) {
            const unsigned middle = (low + high) / 2;
            if (batch.conversions[middle].first_block <= blockIdx.x)
                low = middle;
            else
                high = middle;
        }
        const tiled_conversion conversion = batch.conversions[low];
        const Convert convert = {batch.divisor, batch.reciprocal};
        switch (conversion.to_kind) {
        case BITS8: return do_tile<unsigned char, unsigned char>(conversion, Copy());
        case BITS16: return do_tile<unsigned short, unsigned short>(conversion, Copy());
        case BITS32: return do_tile<unsigned, unsigned>(conversion, Copy());
        case FLOAT16: return convert_tile<Half>(conversion, convert);
        case BFLOAT16: return convert_tile<Bfloat>(conversion, convert);
        case FLOAT32: return convert_tile<float>(conversion, convert);
        case FLOAT64: return convert_tile<double>(conversion, convert);
        }
    }
);
// clang-format on

_Static_assert(sizeof(conversion_batch) <= 4096, "a kernel's parameters must fit in 4 KiB");

static const ost_cuda_kernel CONVERT = {ost_convert_kernel_source, "orthostrat_convert"};

static const unsigned short FLOAT_KINDS[OST_TYPE_COUNT] = {
    [OST_FLOAT16] = FLOAT16,
    [OST_BFLOAT16] = BFLOAT16,
    [OST_FLOAT32] = FLOAT32,
    [OST_FLOAT64] = FLOAT64,
};

/* Fills in all but `first_block`, and returns the number of tiles. */
static size_t describe(const ost_conversion *conversion, int32_t divisor, tiled_conversion *tiled)
{
    *tiled = (tiled_conversion){
        .to = conversion->to, .from = conversion->from, .count = conversion->count};
    size_t width = ost_dtype_of(conversion->to_type).size;
    if (conversion->from && (conversion->to_type != conversion->from_type || divisor != 1)) {
        const size_t from_width = ost_dtype_of(conversion->from_type).size;
        width = from_width > width ? from_width : width;
        tiled->to_kind = FLOAT_KINDS[conversion->to_type];
        tiled->from_kind = FLOAT_KINDS[conversion->from_type];
    } else if (conversion->to == conversion->from) {
        return 0;
    } else {
        const size_t bytes = conversion->count * width;
        const size_t all = (uintptr_t)conversion->to | (uintptr_t)conversion->from | bytes;
        width = all % 2 ? 1 : all % 4 ? 2 : 4;
        tiled->count = bytes / width;
        tiled->to_kind = tiled->from_kind = width == 1 ? BITS8 : width == 2 ? BITS16 : BITS32;
    }
    return (tiled->count * width + TILE_BYTES - 1) / TILE_BYTES;
}

ost_status ost_cuda_prepare_conversions(int32_t device, const char *bundled, ost_error *error)
{
    OST_TRY(ost_nvrtc_load(bundled, error));
    return ost_cuda_prepare_kernel(device, &CONVERT, error);
}

ost_status ost_cuda_convert_all(int32_t device, const ost_conversion *conversions, size_t count,
                                int32_t divisor, void *stream, ost_error *error)
{
    const bool is_power_of_two = divisor > 0 && !(divisor & (divisor - 1));
    const float reciprocal = is_power_of_two ? 1 / (float)divisor : 0;
    for (const ost_conversion *conversion = conversions; conversion < conversions + count;) {
        conversion_batch batch = {.divisor = divisor, .reciprocal = reciprocal};
        /* A grid holds 32 TiB of tiles, and outputs do not alias, so no device can overfill it. */
        unsigned blocks = 0;
        for (; conversion < conversions + count && batch.count < MOST_CONVERSIONS; conversion++) {
            const size_t tiles = describe(conversion, divisor, &batch.conversions[batch.count]);
            if (tiles)
                batch.conversions[batch.count++].first_block = blocks;
            blocks += (unsigned)tiles;
        }
        if (blocks)
            OST_TRY(
                ost_cuda_launch_kernel(device, &CONVERT, blocks, THREADS, &batch, stream, error));
    }
    return OST_OK;
}
