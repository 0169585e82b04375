/* The floor for an in-place float32 sum: shared memory and a loop, with no checks, no timeout and
 * no Python between calls. It moves data in double-buffered chunks, as the library does. */
#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum { CHUNK = 64 << 10, ONE_ROUND = 8 << 10, LINE = 32 }; /* in floats */

typedef struct {
    _Alignas(128) _Atomic uint32_t round;
    float tiny[15];
    _Alignas(128) float data[CHUNK];
} slot;

static slot *slots;
static size_t rank, size;
static int oversubscribed;
static uint32_t this_round;

int bare_bytes(int ranks)
{
    return 2 * ranks * (int)sizeof(slot);
}

void bare_join(void *memory, int own_rank, int ranks, int is_crowded)
{
    slots = memory, rank = (size_t)own_rank, size = (size_t)ranks, oversubscribed = is_crowded;
}

static slot *slot_of(size_t member, uint32_t round)
{
    return &slots[2 * member + round % 2];
}

static void meet(void)
{
    this_round++;
    atomic_store_explicit(&slot_of(rank, this_round)->round, this_round, memory_order_release);
    for (size_t member = 0; member < size; member++)
        while (slot_of(member, this_round)->round != this_round)
            if (oversubscribed)
                sched_yield();
}

/* Adding zero keeps the compiler from calling memcpy, whose `rep movsb` can be far slower. */
static void copy(float *restrict to, const float *restrict from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        to[i] = from[i] + 0.0F;
}

static void copy_out_and_in(float *restrict out, float *restrict buffer, const float *restrict in,
                            size_t count)
{
    for (size_t i = 0; i < count; i++) {
        out[i] = buffer[i] + 0.0F;
        buffer[i] = in[i] + 0.0F;
    }
}

static void add(float *restrict total, const float *restrict other, size_t count)
{
    for (size_t i = 0; i < count; i++)
        total[i] += other[i];
}

static void add_into_both(float *restrict total, float *restrict other, size_t count)
{
    for (size_t i = 0; i < count; i++)
        other[i] = total[i] += other[i];
}

static float *whole_in(slot *place, size_t count)
{
    return count <= sizeof place->tiny / sizeof(float) ? place->tiny : place->data;
}

static void sum_in_one_round(float *data, size_t count)
{
    copy(whole_in(slot_of(rank, this_round + 1), count), data, count);
    meet();
    for (size_t member = 0; member < size; member++)
        if (member != rank)
            add(data, whole_in(slot_of(member, this_round), count), count);
}

typedef struct {
    float *data;
    size_t count, place;
} piece;

static piece piece_of(float *data, size_t count, size_t block, size_t member)
{
    const size_t start = block * CHUNK, left = start < count ? count - start : 0;
    const size_t length = left < CHUNK ? left : CHUNK;
    const size_t each = (length + size * LINE - 1) / (size * LINE) * LINE, first = member * each;
    const size_t rest = first < length ? length - first : 0;
    return (piece){rest ? data + start + first : data, rest < each ? rest : each,
                   member * (CHUNK / size)};
}

static void sum_stretch(float *total, size_t place, size_t count)
{
    const size_t last = rank == size - 1 ? size - 2 : size - 1;
    for (size_t member = 0; member < last; member++)
        if (member != rank)
            add(total, slot_of(member, this_round)->data + place, count);
    add_into_both(total, slot_of(last, this_round)->data + place, count);
    for (size_t member = 0; member < last; member++)
        if (member != rank)
            copy(slot_of(member, this_round)->data + place, total, count);
}

/* With many members, in stretches that stay in the first cache. */
static void sum_own_piece(piece own)
{
    const size_t most = size > 2 ? 512 : CHUNK;
    for (size_t at = 0; at < own.count; at += most)
        sum_stretch(own.data + at, own.place + at, own.count - at < most ? own.count - at : most);
}

/* Each member offers the others their pieces, and finds the sums there two rounds later. */
static void sum_in_pieces(float *data, size_t count)
{
    const size_t blocks = (count + CHUNK - 1) / CHUNK;
    for (size_t block = 0; block < blocks + 2; block++) {
        float *own = slot_of(rank, this_round + 1)->data;
        for (size_t member = 0; member < size; member++) {
            if (member == rank)
                continue;
            const piece offered = piece_of(data, count, block, member);
            float *share = own + offered.place;
            if (block < 2) {
                copy(share, offered.data, offered.count);
                continue;
            }
            const piece summed = piece_of(data, count, block - 2, member);
            const size_t both = offered.count;
            copy_out_and_in(summed.data, share, offered.data, both);
            copy(summed.data + both, share + both, summed.count - both);
        }
        if (block <= blocks)
            meet();
        if (block < blocks)
            sum_own_piece(piece_of(data, count, block, rank));
    }
}

void bare_all_reduce(float *data, size_t count, int calls)
{
    for (int call = 0; call < calls; call++)
        (count * size <= ONE_ROUND ? sum_in_one_round : sum_in_pieces)(data, count);
}
