/* C++: as much of what NVRTC declares by itself as our kernels use, for the host's compiler.
 *
 * Device pointers lead into an inaccessible mapping. A kernel gets at the memory behind them only
 * by assigning CUDA's vector types, which check the access; anything else faults. */
#ifndef STANDIN_BUILTINS_H
#define STANDIN_BUILTINS_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "host_kernel.h"

#define __device__
#define __global__ static
#define __forceinline__ inline

static thread_local struct {
    unsigned x;
} threadIdx, blockIdx;

namespace standin
{
static thread_local host_block *block;
static thread_local bool dry_run;
static thread_local unsigned char dry_loads;
static thread_local uintptr_t stack_top;

static bool is_local(const void *pointer)
{
    return stack_top - (uintptr_t)pointer < 1 << 16;
}

[[noreturn]] static void refuse(const char *reason)
{
    fprintf(stderr, "stand-in: %s, which is not modelled\n", reason);
    abort();
}

static void record_reach(host_reach (&reaches)[HOST_REACHES], uintptr_t begin, uintptr_t end)
{
    const uintptr_t allocation = block->allocation_of(begin);
    for (host_reach &reach : reaches) {
        if (!reach.end)
            reach = {allocation, begin, end};
        if (reach.allocation == allocation) {
            reach.begin = reach.begin < begin ? reach.begin : begin;
            reach.end = reach.end > end ? reach.end : end;
            return;
        }
    }
    refuse("a block reaches into too many allocations");
}

/* The host memory behind an access; in a dry run, null for device memory. */
static inline void *resolve(const void *pointer, size_t size, bool write)
{
    if (is_local(pointer))
        return (void *)pointer;
    const uintptr_t begin = (uintptr_t)pointer, end = begin + size;
    if (dry_run) {
        block->misaligned |= begin % size != 0;
        record_reach(block->reach[write], begin, end);
        return nullptr;
    }
    for (const host_reach &reach : block->reach[write])
        if (reach.begin <= begin && end <= reach.end)
            return reach.bytes + (begin - reach.begin);
    refuse("a kernel's addresses depend on its data");
}

template <size_t Size> struct vector {
    char bytes[Size];

    vector() = default;
    vector(const vector &other)
    {
        *this = other;
    }
    void operator=(const vector &other)
    {
        const void *from = resolve(&other, Size, false);
        void *to = resolve(this, Size, true);
        if (to && from)
            memcpy(to, from, Size);
        else if (to)
            memset(to, ++dry_loads, Size);
    }
};

template <class To, class From> static To reinterpret(From from)
{
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <class Parameter> Parameter parameter_of(void (*)(Parameter));

template <auto Kernel>
static void run(const void *parameter, unsigned index, unsigned threads, host_block *its_block,
                bool is_dry_run)
{
    stack_top = (uintptr_t)__builtin_frame_address(0);
    block = its_block;
    dry_run = is_dry_run;
    blockIdx.x = index;
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
        Kernel(*(const decltype(parameter_of(Kernel)) *)parameter);
}
} // namespace standin

using uchar1 = standin::vector<1>;
using ushort1 = standin::vector<2>;
using uint1 = standin::vector<4>;
using uint2 = standin::vector<8>;
using uint4 = standin::vector<16>;

#define __uint_as_float standin::reinterpret<float, unsigned>
#define __float_as_uint standin::reinterpret<unsigned, float>

/* The instructions that inline PTX may use. */
static float ptx_cvt_f32_f16(unsigned short bits)
{
    return (float)standin::reinterpret<_Float16>(bits);
}

static unsigned short ptx_cvt_rn_f16_f32(float value)
{
    return standin::reinterpret<unsigned short>((_Float16)value);
}

#endif
