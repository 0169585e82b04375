#include "backends/shm/algorithms.h"

static size_t one_round(ost_shm_rounds *rounds, const ost_op *op, size_t longest)
{
    (void)rounds, (void)op, (void)longest;
    return 1;
}

static void copy_nothing(ost_shm_rounds *rounds, const ost_op *op)
{
    (void)rounds, (void)op;
}

const ost_shm_algorithm ost_shm_calls_only = {one_round, copy_nothing, copy_nothing};

/* One round in which every member reduces the whole tensor is faster than two pipelined rounds,
 * until each member has too much to read. */
static bool is_small_reduction(const ost_op *op)
{
    enum { READ_BY_EACH = 32 << 10, ALWAYS = 256 };
    const size_t bytes = op->send.count * op->dtype.size;
    return bytes <= ALWAYS || bytes * (size_t)op->size <= READ_BY_EACH;
}

const ost_shm_algorithm *ost_shm_choose_algorithm(const ost_request *request)
{
    const ost_op *op = &request->op;
    if (request->compare_only || op->kind == OST_BARRIER)
        return &ost_shm_calls_only;
    if (!ost_rules[op->kind].reduces || op->size == 1)
        return &ost_shm_direct_copy;
    if (op->kind == OST_REDUCE_SCATTER || is_small_reduction(op))
        return &ost_shm_direct_reduction;
    return &ost_shm_pipelined_reduction;
}
