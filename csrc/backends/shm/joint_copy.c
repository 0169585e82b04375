#include "backends/shm/joint_copy.h"

#include "backends/shm/copier.h"

/* A claim costs a cache miss, and at the end one rank may wait for the other's last chunk. */
enum { CHUNKS = 16, MIN_CHUNK_BYTES = 16 << 10, MAX_CHUNK_BYTES = 512 << 10 };

static void start(ost_shm_joint_copy *copy, ost_shm_joint_state *shared, size_t total)
{
    const size_t even = total / CHUNKS / MIN_CHUNK_BYTES * MIN_CHUNK_BYTES;
    copy->shared = shared;
    copy->total = total;
    copy->chunked = shared->output.pid ? ost_shm_whole_pages(&shared->output, total)
                                       : (ost_shm_range){0, total};
    copy->chunk_bytes = even < MIN_CHUNK_BYTES   ? MIN_CHUNK_BYTES
                        : even > MAX_CHUNK_BYTES ? MAX_CHUNK_BYTES
                                                 : even;
    copy->chunks = (copy->chunked.bytes + copy->chunk_bytes - 1) / copy->chunk_bytes;
    copy->copied = copy->claims_seen = 0;
    copy->has_claimed_everything = false;
}

void ost_shm_joint_copy_answer(ost_shm_joint_copy *copy, ost_shm_joint_state *shared,
                               const ost_arena_address *input, char *output, size_t total)
{
    char *mapped;
    shared->is_accepted = ost_shm_peer_mappings_map(&copy->mappings, input, NULL, &mapped);
    if (!shared->is_accepted)
        return;
    atomic_store_explicit(&shared->claims, 0, memory_order_relaxed);
    atomic_store_explicit(&shared->has_receiver_finished, false, memory_order_relaxed);
    shared->output = (ost_arena_address){0};
    copy->is_exposed = ost_arena_locate(output, total, &shared->output);
    copy->input = mapped;
    copy->output = output;
    start(copy, shared, total);
}

void ost_shm_joint_copy_join(ost_shm_joint_copy *copy, ost_shm_joint_state *shared,
                             const char *input, size_t total)
{
    copy->is_sender = true;
    copy->input = input;
    if (!ost_shm_peer_mappings_map(&copy->mappings, &shared->output, NULL, &copy->output))
        copy->output = NULL;
    start(copy, shared, total);
}

static void copy_range(const ost_shm_joint_copy *copy, size_t offset, size_t bytes)
{
    ost_shm_copy_out(copy->output + offset, copy->input + offset, bytes, copy->total);
}

/* The timeout counts from the last progress, so a sender that only waits must notice some. */
static bool watch_receiver(ost_shm_joint_copy *copy)
{
    const uint64_t before = copy->claims_seen;
    copy->claims_seen = atomic_load_explicit(&copy->shared->claims, memory_order_relaxed);
    return copy->claims_seen != before;
}

bool ost_shm_joint_copy_advance(ost_shm_joint_copy *copy)
{
    if (!copy->output)
        return watch_receiver(copy);
    if (copy->has_claimed_everything)
        return false;
    if (atomic_fetch_add_explicit(&copy->shared->claims, 1, memory_order_relaxed) < copy->chunks) {
        const size_t index = copy->is_sender ? copy->chunks - 1 - copy->copied : copy->copied;
        const size_t offset = index * copy->chunk_bytes;
        copy_range(copy, copy->chunked.offset + offset,
                   ost_shm_chunk_bytes(copy->chunked.bytes, offset, copy->chunk_bytes));
        copy->copied++;
        return true;
    }
    copy->has_claimed_everything = true;
    if (!copy->is_sender) {
        const size_t end = copy->chunked.offset + copy->chunked.bytes;
        copy_range(copy, 0, copy->chunked.offset);
        copy_range(copy, end, copy->total - end);
        copy->shared->has_receiver_finished = true;
    }
    return true;
}

void ost_shm_joint_copy_free(ost_shm_joint_copy *copy)
{
    /* A peer that went on would fill the holes that withdrawing and freeing leave. */
    if (copy->shared)
        atomic_fetch_add_explicit(&copy->shared->claims, copy->chunks, memory_order_relaxed);
    if (copy->shared && copy->is_exposed && copy->chunked.bytes)
        ost_arena_withdraw(copy->output + copy->chunked.offset, copy->chunked.bytes);
    ost_shm_peer_mappings_free(&copy->mappings);
}
