/* Collectives on tensors that lie in their ranks' arenas, and that the members map (offers.h).
 *
 * A receiver copies or reduces straight from the senders' inputs. Where that would leave a sender
 * idle and the output is shared too, the sender writes a part of it. In an all-reduce or a reduce,
 * each member reduces one slice of all inputs, and writes it to all outputs.
 *
 * A member that gives up must be safe from a peer that was only stopped and later resumes.
 * - That peer may still write. So the member withdraws the pages of its output that it exposed. The
 *   first and last pages of a tensor may also hold other tensors, and are never exposed.
 * - That peer may still read, from an input that has since changed or from withdrawn pages. So in a
 *   last round, each member confirms that it had not given up when all had finished. */
#include <unistd.h>

#include "backends/shm/algorithms.h"
#include "backends/shm/offers.h"

enum { OFFER_ROUND, MAPPED_ROUND, CLOSING_ROUNDS = 2 };
enum { READ_PER_ROUND = 4 << 20, CACHE_BLOCK_BYTES = 8 << 10 };

static size_t bytes_of(const ost_op *op, ost_part part)
{
    return part.count * op->dtype.size;
}

/* Piece `index` of `count` nearly equal ones. */
static ost_shm_range piece_of(ost_shm_range whole, size_t index, size_t count)
{
    const size_t each =
        ost_shm_count_chunks(whole.bytes, count * OST_SHM_ALIGNMENT) * OST_SHM_ALIGNMENT;
    return (ost_shm_range){whole.offset + index * each,
                           ost_shm_chunk_bytes(whole.bytes, index * each, each)};
}

/* The piece for this round, which is empty in the closing rounds. */
static ost_shm_range piece_of_round(const ost_shm_rounds *rounds, ost_shm_range whole)
{
    return piece_of(whole, rounds->round - MAPPED_ROUND,
                    rounds->rounds - MAPPED_ROUND - CLOSING_ROUNDS);
}

/* The outputs of a reduction are exposed but for a margin at each end, which goes through the
 * slots. Its size cannot depend on the address, which differs among the members. */
static size_t margin_bytes(void)
{
    return (size_t)getpagesize();
}

static ost_shm_range between_margins(const ost_op *op)
{
    return (ost_shm_range){margin_bytes(), op->send.count * op->dtype.size - 2 * margin_bytes()};
}

/* What the sender of `bytes` writes to `output`, so that all members have about as much to copy. */
static ost_shm_range written_by_sender(const ost_op *op, const ost_arena_address *output,
                                       size_t bytes)
{
    const ost_who receivers = ost_rules[op->kind].recv.who;
    if (output->pid == 0 || receivers == OST_EVERYONE)
        return (ost_shm_range){0};
    return ost_shm_whole_pages(output,
                               receivers == OST_ROOT_ONLY ? bytes : bytes / (size_t)op->size);
}

static bool map_peer(ost_shm_rounds *rounds, const ost_op *op, int32_t member)
{
    ost_shm_peer *peer = &rounds->peers[member];
    ost_shm_offer offer = ost_shm_offer_of(rounds, op, member, op->position);
    if (!ost_shm_reduces_slices(op)) {
        const ost_shm_offer own = ost_shm_offer_of(rounds, op, op->position, member);
        const size_t sent = bytes_of(op, ost_op_send_part(op, member));
        const size_t received = bytes_of(op, ost_op_recv_part(op, member));
        if (ost_op_sends(op, op->position))
            peer->written_to = written_by_sender(op, &offer.output, sent);
        if (ost_op_sends(op, member))
            peer->written_by = written_by_sender(op, &own.output, received);
        if (peer->written_to.bytes == 0)
            offer.output = (ost_arena_address){0};
        if (!ost_op_receives(op, op->position))
            offer.input = (ost_arena_address){0};
    }
    return ost_shm_peer_mappings_map(&peer->mappings, &offer.input, NULL, &peer->input) &&
           ost_shm_peer_mappings_map(&peer->mappings, &offer.output, peer->input, &peer->output);
}

static bool map_peers(ost_shm_rounds *rounds, const ost_op *op)
{
    for (int32_t member = 0; member < op->size; member++) {
        ost_shm_peer *peer = &rounds->peers[member];
        *peer = (ost_shm_peer){.mappings = peer->mappings};
        if (member != op->position && !map_peer(rounds, op, member))
            return false;
    }
    ost_shm_peer *own = &rounds->peers[op->position];
    own->input = ost_op_send_part(op, op->position).data;
    own->output = op->recv.data;
    return true;
}

static void expose(ost_shm_rounds *rounds, const ost_op *op)
{
    rounds->is_exposed = true;
    if (!ost_op_receives(op, op->position))
        return;
    for (int32_t member = 0; member < op->size; member++) {
        ost_shm_peer *peer = &rounds->peers[member];
        const ost_shm_range range = ost_shm_reduces_slices(op) && member == op->position
                                        ? between_margins(op)
                                        : peer->written_by;
        if (range.bytes)
            peer->exposed =
                (ost_part){ost_op_recv_part(op, member).data + range.offset, range.bytes};
    }
}

static size_t count_rounds(ost_shm_rounds *rounds, const ost_op *op, size_t longest)
{
    const ost_rule *rule = &ost_rules[op->kind];
    const size_t members = (size_t)op->size;
    const size_t read = longest * (rule->send.parted || rule->recv.parted ? members : 1);
    rounds->output_bytes = ost_shm_output_bytes(op, longest);
    return MAPPED_ROUND + ost_shm_count_chunks(read, READ_PER_ROUND) + CLOSING_ROUNDS;
}

static void put(ost_shm_rounds *rounds, const ost_op *op)
{
    if (rounds->round + 1 == rounds->rounds)
        rounds->is_exposed = false;
    if (rounds->round != MAPPED_ROUND)
        return;
    ost_shm_slot *slot = ost_shm_rounds_slot(rounds, op->position, 0);
    slot->inline_data[0] = (char)rounds->has_mapped;
    if (rounds->has_mapped)
        expose(rounds, op);
    if (!ost_shm_reduces_slices(op))
        return;
    const ost_shm_range inner = between_margins(op);
    ost_copy(ost_shm_slot_body(slot), op->send.data, inner.offset);
    ost_copy(ost_shm_slot_body(slot) + inner.offset, op->send.data + inner.offset + inner.bytes,
             inner.offset);
}

static bool have_all_mapped(const ost_shm_rounds *rounds)
{
    for (int32_t member = 0; member < rounds->params.size; member++)
        if (!ost_shm_rounds_slot(rounds, member, 0)->inline_data[0])
            return false;
    return true;
}

static void copy_range(const ost_shm_rounds *rounds, char *to, const char *from,
                       ost_shm_range whole)
{
    const ost_shm_range piece = piece_of_round(rounds, whole);
    if (piece.bytes)
        ost_shm_copy_out(to + piece.offset, from + piece.offset, piece.bytes, rounds->output_bytes);
}

static void copy_parts(const ost_shm_rounds *rounds, const ost_op *op)
{
    /* Each member starts at another, so that they do not all read from one core's cache. */
    for (int32_t step = 0; step < op->size; step++) {
        const int32_t member = (op->position + step) % op->size;
        const ost_shm_peer *peer = &rounds->peers[member];
        copy_range(rounds, peer->output, ost_op_send_part(op, member).data, peer->written_to);
        if (!ost_op_receives(op, op->position) || !ost_op_sends(op, member))
            continue;
        const ost_part output = ost_op_recv_part(op, member);
        const size_t rest = peer->written_by.offset + peer->written_by.bytes;
        copy_range(rounds, output.data, peer->input, (ost_shm_range){0, peer->written_by.offset});
        copy_range(rounds, output.data, peer->input,
                   (ost_shm_range){rest, bytes_of(op, output) - rest});
    }
}

static void point_at_inputs(ost_shm_rounds *rounds, size_t offset)
{
    for (int32_t member = 0; member < rounds->params.size; member++)
        rounds->inputs[member] = rounds->peers[member].input + offset;
}

static void reduce_own_part(ost_shm_rounds *rounds, const ost_op *op)
{
    const ost_part output = ost_op_recv_part(op, 0);
    const ost_shm_range piece = piece_of_round(rounds, (ost_shm_range){0, bytes_of(op, output)});
    if (piece.bytes == 0)
        return;
    point_at_inputs(rounds, piece.offset);
    ost_shm_reduce(rounds, op, output.data + piece.offset, NULL, piece.bytes);
}

static void reduce_margin(ost_shm_rounds *rounds, const ost_op *op, size_t sent_at, size_t offset)
{
    for (int32_t member = 0; member < op->size; member++)
        rounds->inputs[member] =
            ost_shm_slot_body(ost_shm_rounds_slot(rounds, member, 0)) + sent_at;
    ost_shm_reduce(rounds, op, op->recv.data + offset, NULL, margin_bytes());
}

static void reduce_into_outputs(ost_shm_rounds *rounds, const ost_op *op, size_t offset,
                                size_t bytes)
{
    const ost_shm_peer *all = rounds->peers;
    point_at_inputs(rounds, offset);
    if (ost_rules[op->kind].rooted) {
        ost_shm_reduce(rounds, op, all[op->root].output + offset, NULL, bytes);
        return;
    }
    ost_shm_reduce(rounds, op, all[0].output + offset, all[1].output + offset, bytes);
    for (int32_t member = 2; member < op->size; member++)
        ost_copy(all[member].output + offset, all[0].output + offset, bytes);
}

static void reduce_own_slice(ost_shm_rounds *rounds, const ost_op *op)
{
    const ost_shm_range inner = between_margins(op);
    if (rounds->round == MAPPED_ROUND && ost_op_receives(op, op->position)) {
        reduce_margin(rounds, op, 0, 0);
        reduce_margin(rounds, op, inner.offset, inner.offset + inner.bytes);
    }
    const ost_shm_range piece =
        piece_of_round(rounds, piece_of(inner, (size_t)op->position, (size_t)op->size));
    for (size_t at = 0; at < piece.bytes; at += CACHE_BLOCK_BYTES)
        reduce_into_outputs(rounds, op, piece.offset + at,
                            ost_shm_chunk_bytes(piece.bytes, at, CACHE_BLOCK_BYTES));
}

static void take(ost_shm_rounds *rounds, const ost_op *op)
{
    if (rounds->round == OFFER_ROUND) {
        rounds->has_mapped = map_peers(rounds, op);
    } else if (rounds->round == MAPPED_ROUND && !have_all_mapped(rounds)) {
        rounds->is_exposed = false;
        rounds->restarts = true;
    } else if (ost_shm_reduces_slices(op)) {
        reduce_own_slice(rounds, op);
    } else if (ost_rules[op->kind].reduces) {
        reduce_own_part(rounds, op);
    } else {
        copy_parts(rounds, op);
    }
}

const ost_shm_algorithm ost_shm_zero_copy = {count_rounds, put, take};

void ost_shm_zero_copy_free(ost_shm_rounds *rounds)
{
    if (rounds->is_exposed)
        ost_arena_keep_readable();
    for (int32_t member = 0; rounds->peers && member < rounds->params.size; member++) {
        ost_shm_peer *peer = &rounds->peers[member];
        if (rounds->is_exposed && peer->exposed.count)
            ost_arena_withdraw(peer->exposed.data, peer->exposed.count);
        ost_shm_peer_mappings_free(&peer->mappings);
    }
}
