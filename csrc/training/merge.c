/* Merges changed weights into their master copy, on the CPU. */
#include "training/merge.h"

#include <string.h>

enum { BLOCK = 1024, WIDEST = 8 };

static ost_merge block_at(const ost_merge *merge, size_t at)
{
    const size_t size = ost_dtype_of(merge->type).size;
    ost_merge block = *merge;
    block.master += at * ost_dtype_of(merge->master_type).size;
    block.known += at * size;
    block.weights = merge->weights ? merge->weights + at * size : NULL;
    block.count = merge->count - at < BLOCK ? merge->count - at : BLOCK;
    return block;
}

static void round_master(const ost_merge *block, char *rounded)
{
    ost_convert_all(
        &(ost_conversion){rounded, block->master, block->count, block->type, block->master_type}, 1,
        1);
}

static void merge_block(const ost_merge *block)
{
    const size_t size = ost_dtype_of(block->type).size;
    const size_t wide = ost_dtype_of(block->master_type).size;
    char rounded[BLOCK * WIDEST], widened[BLOCK * WIDEST];
    round_master(block, rounded);
    ost_convert_all(
        &(ost_conversion){widened, block->weights, block->count, block->master_type, block->type},
        1, 1);
    for (size_t i = 0; i < block->count; i++) {
        const char *weight = block->weights + i * size;
        if (memcmp(weight, block->known + i * size, size) != 0 &&
            memcmp(weight, rounded + i * size, size) != 0)
            memcpy(block->master + i * wide, widened + i * wide, wide);
    }
    memcpy(block->known, block->weights, block->count * size);
}

void ost_merge_run(const ost_merge *merge)
{
    const size_t size = ost_dtype_of(merge->type).size;
    if (memcmp(merge->weights, merge->known, merge->count * size) == 0)
        return;
    for (size_t at = 0; at < merge->count; at += BLOCK) {
        const ost_merge block = block_at(merge, at);
        merge_block(&block);
    }
}

bool ost_merge_master_has_changed(const ost_merge *merge)
{
    char rounded[BLOCK * WIDEST];
    for (size_t at = 0; at < merge->count; at += BLOCK) {
        const ost_merge block = block_at(merge, at);
        round_master(&block, rounded);
        if (memcmp(rounded, block.known, block.count * ost_dtype_of(block.type).size) != 0)
            return true;
    }
    return false;
}
