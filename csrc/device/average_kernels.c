/* A signed value is made unsigned by adding `bias`, half its range, which flips its top bit. The
 * sum of n such values, divided by n, is the average rounded down, plus the bias.
 *
 * An 8-bit value becomes one 32-bit word, a 32-bit value one 64-bit word, and a 64-bit value two
 * 64-bit words that hold its low and its high half. */
#include "device/average_kernels.h"

#include <pthread.h>
#include <stdlib.h>

enum { THREADS = 256, MOST_BLOCKS = 1024 };

/* Opens a kernel and its loop over this thread's elements, at %value_at and %words_at. */
#define BEGIN_KERNEL(name)                                                                  \
    ".visible .entry " name "(.param .u64 values, .param .u64 words, .param .u64 count,\n"  \
    "    .param .u64 value_bytes, .param .u64 words_bytes, .param .u64 bias,\n"             \
    "    .param .u64 members)\n"                                                            \
    "{\n"                                                                                   \
    "    .reg .pred %is8, %is32, %is64, %done, %negative, %inexact, %round_up;\n"           \
    "    .reg .b64 %values, %words, %count, %value_bytes, %words_bytes, %bias, %members;\n" \
    "    .reg .b64 %thread, %threads, %block, %blocks, %index, %value_at, %words_at;\n"     \
    "    .reg .b64 %value, %low, %high, %upper, %rest;\n"                                   \
    "    ld.param.u64 %values, [values];\n"                                                 \
    "    ld.param.u64 %words, [words];\n"                                                   \
    "    ld.param.u64 %count, [count];\n"                                                   \
    "    ld.param.u64 %value_bytes, [value_bytes];\n"                                       \
    "    ld.param.u64 %words_bytes, [words_bytes];\n"                                       \
    "    ld.param.u64 %bias, [bias];\n"                                                     \
    "    ld.param.u64 %members, [members];\n"                                               \
    "    cvta.to.global.u64 %values, %values;\n"                                            \
    "    cvta.to.global.u64 %words, %words;\n"                                              \
    "    setp.eq.u64 %is8, %value_bytes, 1;\n"                                              \
    "    setp.eq.u64 %is32, %value_bytes, 4;\n"                                             \
    "    setp.eq.u64 %is64, %value_bytes, 8;\n"                                             \
    "    cvt.u64.u32 %thread, %tid.x;\n"                                                    \
    "    cvt.u64.u32 %threads, %ntid.x;\n"                                                  \
    "    cvt.u64.u32 %block, %ctaid.x;\n"                                                   \
    "    cvt.u64.u32 %blocks, %nctaid.x;\n"                                                 \
    "    mad.lo.u64 %index, %block, %threads, %thread;\n"                                   \
    "NEXT:\n"                                                                               \
    "    setp.ge.u64 %done, %index, %count;\n"                                              \
    "    @%done ret;\n"                                                                     \
    "    mad.lo.u64 %value_at, %index, %value_bytes, %values;\n"                            \
    "    mad.lo.u64 %words_at, %index, %words_bytes, %words;\n"

#define END_KERNEL                                        \
    "    mad.lo.u64 %index, %blocks, %threads, %index;\n" \
    "    bra NEXT;\n"                                     \
    "}\n"

/* A driver compiles any older version, for any newer GPU. A load into a wider register fills it
 * with zeros, and a store from one takes its low bits. */
// clang-format off
static const char PTX[] =
    ".version 6.0\n"
    ".target sm_35\n"
    ".address_size 64\n"

    BEGIN_KERNEL("orthostrat_widen")
    "    @%is8 ld.global.u8 %value, [%value_at];\n"
    "    @%is32 ld.global.u32 %value, [%value_at];\n"
    "    @%is64 ld.global.u64 %value, [%value_at];\n"
    "    xor.b64 %value, %value, %bias;\n"
    "    and.b64 %low, %value, 0xffffffff;\n"
    "    shr.u64 %high, %value, 32;\n"
    "    @%is8 st.global.u32 [%words_at], %low;\n"
    "    @!%is8 st.global.u64 [%words_at], %low;\n"
    "    @%is64 st.global.u64 [%words_at+8], %high;\n"
    END_KERNEL

    BEGIN_KERNEL("orthostrat_narrow")
    "    @%is8 ld.global.u32 %low, [%words_at];\n"
    "    @!%is8 ld.global.u64 %low, [%words_at];\n"
    "    mov.u64 %upper, 0;\n"
    "    @!%is64 bra DIVIDE;\n"
    /* Long division of high * 2^32 + low. What high leaves over joins low; each of the two is
     * below members * 2^32, so together they fit. */
    "    ld.global.u64 %high, [%words_at+8];\n"
    "    div.u64 %upper, %high, %members;\n"
    "    mul.lo.u64 %rest, %upper, %members;\n"
    "    sub.u64 %rest, %high, %rest;\n"
    "    mad.lo.u64 %low, %rest, 0x100000000, %low;\n"
    "DIVIDE:\n"
    "    div.u64 %value, %low, %members;\n"
    "    mul.lo.u64 %rest, %value, %members;\n"
    "    setp.ne.u64 %inexact, %rest, %low;\n"
    "    mad.lo.u64 %value, %upper, 0x100000000, %value;\n"
    /* That is rounded down. Toward zero, a negative average that is not exact is one more. */
    "    setp.lt.u64 %negative, %value, %bias;\n"
    "    and.pred %round_up, %negative, %inexact;\n"
    "    @%round_up add.u64 %value, %value, 1;\n"
    "    xor.b64 %value, %value, %bias;\n"
    "    @%is8 st.global.u8 [%value_at], %value;\n"
    "    @%is32 st.global.u32 [%value_at], %value;\n"
    "    @%is64 st.global.u64 [%value_at], %value;\n"
    END_KERNEL;
// clang-format on

static const struct {
    ost_cuda_words words;
    uint64_t bias;
} FORMS[OST_TYPE_COUNT] = {
    [OST_INT8] = {{OST_UINT32, 1, 4}, UINT64_C(1) << 7U},
    [OST_UINT8] = {{OST_UINT32, 1, 4}, 0},
    [OST_INT32] = {{OST_UINT64, 1, 8}, UINT64_C(1) << 31U},
    [OST_UINT32] = {{OST_UINT64, 1, 8}, 0},
    [OST_INT64] = {{OST_UINT64, 2, 16}, UINT64_C(1) << 63U},
    [OST_UINT64] = {{OST_UINT64, 2, 16}, 0},
};

ost_cuda_words ost_cuda_words_of(ost_type type)
{
    return FORMS[type].words;
}

/* Never freed, like their context. */
typedef struct kernels {
    const struct kernels *next;
    CUcontext context;
    CUfunction widen, narrow;
} kernels;

static const kernels *_Atomic loaded;
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static const kernels *look_up(CUcontext context)
{
    const kernels *each = loaded;
    while (each && each->context != context)
        each = each->next;
    return each;
}

static ost_status compile(kernels *fresh, ost_error *error)
{
    CUmodule module;
    OST_TRY(OST_CUDA(error, cuModuleLoadData, &module, PTX));
    OST_TRY(OST_CUDA(error, cuModuleGetFunction, &fresh->widen, module, "orthostrat_widen"));
    return OST_CUDA(error, cuModuleGetFunction, &fresh->narrow, module, "orthostrat_narrow");
}

/* Needs the lock. */
static ost_status load(CUcontext context, const kernels **found, ost_error *error)
{
    if ((*found = look_up(context)))
        return OST_OK;
    kernels *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return ost_fail_memory(error);
    *fresh = (kernels){.next = loaded, .context = context};
    const CUstreamCaptureMode mode = ost_cuda_begin_relaxed();
    const ost_status status = compile(fresh, error);
    ost_cuda_end_relaxed(mode);
    if (status != OST_OK) {
        free(fresh);
        ost_error_append(error,
                         "; an integer avg needs the driver to compile two kernels, so check "
                         "that libnvidia-ptxjitcompiler is installed and "
                         "CUDA_DISABLE_PTX_JIT is not set");
        return status;
    }
    loaded = *found = fresh;
    return OST_OK;
}

static ost_status find(const kernels **found, ost_error *error)
{
    CUcontext context;
    OST_TRY(OST_CUDA(error, cuCtxGetCurrent, &context));
    if ((*found = look_up(context)))
        return OST_OK;
    pthread_mutex_lock(&loading);
    const ost_status status = load(context, found, error);
    pthread_mutex_unlock(&loading);
    return status;
}

void ost_cuda_preload_average(void)
{
    const kernels *found;
    ost_error ignored;
    find(&found, &ignored);
}

static ost_status launch(bool narrows, const ost_op *op, ost_part values, char *words,
                         CUstream stream, ost_error *error)
{
    if (values.count == 0)
        return OST_OK;
    const kernels *found;
    OST_TRY(find(&found, error));
    uint64_t arguments[] = {(uintptr_t)values.data,
                            (uintptr_t)words,
                            values.count,
                            op->dtype.size,
                            FORMS[op->dtype.type].words.bytes,
                            FORMS[op->dtype.type].bias,
                            (uint64_t)op->size};
    void *pointers[OST_LENGTH(arguments)];
    for (size_t i = 0; i < OST_LENGTH(arguments); i++)
        pointers[i] = &arguments[i];
    const size_t needed = (values.count + THREADS - 1) / THREADS;
    const unsigned blocks = needed < MOST_BLOCKS ? (unsigned)needed : MOST_BLOCKS;
    return OST_CUDA(error, cuLaunchKernel, narrows ? found->narrow : found->widen, blocks, 1, 1,
                    THREADS, 1, 1, 0, stream, pointers, NULL);
}

ost_status ost_cuda_widen(const ost_op *op, ost_part values, char *words, CUstream stream,
                          ost_error *error)
{
    return launch(false, op, values, words, stream, error);
}

ost_status ost_cuda_narrow(const ost_op *op, ost_part values, char *words, CUstream stream,
                           ost_error *error)
{
    return launch(true, op, values, words, stream, error);
}
