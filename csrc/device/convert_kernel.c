/* Moves are cut into tiles of equal bytes, and each block does one tile. Their descriptions travel
 * as the kernel's parameter, so a launch copies nothing and a graph can keep it. */
#include "device/convert_kernel.h"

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
        MOST_MOVES = 127,                                                               \
    };                                                                                  \
    enum { BITS8, BITS16, BITS32, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };                \
    typedef struct {                                                                    \
        char *to;                                                                       \
        const char *from; /* may be null for bits */                                    \
        unsigned long long count;                                                       \
        unsigned first_block;                                                           \
        unsigned short to_kind, from_kind; /* the same bits, or any two floats */       \
    } tiled_move;                                                                       \
    typedef struct {                                                                    \
        unsigned count;                                                                 \
        int divisor;                                                                    \
        float reciprocal; /* if it is exact, else 0 */                                  \
        tiled_move moves[MOST_MOVES];                                                   \
    } move_batch;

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

    /* The block does `count` packs of `Lanes` elements, and leaps over `gap` more after `head`. */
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

    /* Packs where both sides reach a pack's boundary together, and single elements elsewhere. */
    template <class To, class From, class Action>
    __device__ __forceinline__ void do_tile(const tiled_move &move, Action action)
    {
        constexpr unsigned WIDTH = sizeof(To) > sizeof(From) ? sizeof(To) : sizeof(From);
        constexpr unsigned LANES = PACK_BYTES / WIDTH, TILE = TILE_BYTES / WIDTH;
        const unsigned long long start = (unsigned long long)(blockIdx.x - move.first_block) * TILE;
        const unsigned count = move.count - start < TILE ? (unsigned)(move.count - start) : TILE;
        const bool zeros = !move.from;
        To *to = (To *)move.to + start;
        const From *from = (const From *)(zeros ? move.to : move.from) + start;
        const unsigned skew = (unsigned long long)to / sizeof(To) % LANES;
        const unsigned head = (LANES - skew) % LANES;
        const bool together = (unsigned long long)from / sizeof(From) % LANES == skew;
        const unsigned packs = together && count > head ? (count - head) / LANES : 0;
        sweep<LANES>(to + head, from + head, zeros, packs, 0, 0, action);
        sweep<1>(to, from, zeros, count - packs * LANES, head, packs * LANES, action);
    }

    template <class To>
    __device__ __forceinline__ void convert_tile(const tiled_move &move, Convert convert)
    {
        switch (move.from_kind) {
        case FLOAT16: return do_tile<To, Half>(move, convert);
        case BFLOAT16: return do_tile<To, Bfloat>(move, convert);
        case FLOAT32: return do_tile<To, float>(move, convert);
        case FLOAT64: return do_tile<To, double>(move, convert);
        }
    }

    extern "C" __global__ void __launch_bounds__(THREADS) orthostrat_move(const move_batch batch)
    {
        unsigned low = 0, high = batch.count;
        while (high - low > 1) {
            const unsigned middle = (low + high) / 2;
            if (batch.moves[middle].first_block <= blockIdx.x)
                low = middle;
            else
                high = middle;
        }
        const tiled_move move = batch.moves[low];
        const Convert convert = {batch.divisor, batch.reciprocal};
        switch (move.to_kind) {
        case BITS8: return do_tile<unsigned char, unsigned char>(move, Copy());
        case BITS16: return do_tile<unsigned short, unsigned short>(move, Copy());
        case BITS32: return do_tile<unsigned, unsigned>(move, Copy());
        case FLOAT16: return convert_tile<Half>(move, convert);
        case BFLOAT16: return convert_tile<Bfloat>(move, convert);
        case FLOAT32: return convert_tile<float>(move, convert);
        case FLOAT64: return convert_tile<double>(move, convert);
        }
    }
);
// clang-format on

_Static_assert(sizeof(move_batch) <= 4096, "a kernel's parameters must fit in 4 KiB");

static const unsigned short FLOAT_KINDS[OST_TYPE_COUNT] = {
    [OST_FLOAT16] = FLOAT16,
    [OST_BFLOAT16] = BFLOAT16,
    [OST_FLOAT32] = FLOAT32,
    [OST_FLOAT64] = FLOAT64,
};

/* Fills in all but `first_block`, and returns the number of tiles. */
static size_t describe(const ost_conversion *move, int32_t divisor, tiled_move *tiled)
{
    *tiled = (tiled_move){.to = move->to, .from = move->from, .count = move->count};
    size_t width = ost_dtype_of(move->to_type).size;
    if (move->from && (move->to_type != move->from_type || divisor != 1)) {
        const size_t from_width = ost_dtype_of(move->from_type).size;
        width = from_width > width ? from_width : width;
        tiled->to_kind = FLOAT_KINDS[move->to_type];
        tiled->from_kind = FLOAT_KINDS[move->from_type];
    } else if (move->to == move->from) {
        return 0;
    } else {
        const size_t bytes = move->count * width;
        const size_t all = (uintptr_t)move->to | (uintptr_t)move->from | bytes;
        width = all % 2 ? 1 : all % 4 ? 2 : 4;
        tiled->count = bytes / width;
        tiled->to_kind = tiled->from_kind = width == 1 ? BITS8 : width == 2 ? BITS16 : BITS32;
    }
    return (tiled->count * width + TILE_BYTES - 1) / TILE_BYTES;
}

ost_status ost_convert_kernel_launch(CUfunction kernel, const ost_conversion *moves, size_t count,
                                     int32_t divisor, CUstream stream, ost_error *error)
{
    const bool is_power_of_two = divisor > 0 && !(divisor & (divisor - 1));
    const float reciprocal = is_power_of_two ? 1 / (float)divisor : 0;
    for (const ost_conversion *move = moves; move < moves + count;) {
        move_batch batch = {.divisor = divisor, .reciprocal = reciprocal};
        /* A grid holds 32 TiB of tiles, and outputs do not overlap, so no device can overfill it.
         */
        unsigned blocks = 0;
        for (; move < moves + count && batch.count < MOST_MOVES; move++) {
            const size_t tiles = describe(move, divisor, &batch.moves[batch.count]);
            if (tiles)
                batch.moves[batch.count++].first_block = blocks;
            blocks += (unsigned)tiles;
        }
        if (blocks)
            OST_TRY(OST_CUDA(error, cuLaunchKernel, kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream,
                             (void *[]){&batch}, NULL));
    }
    return OST_OK;
}
