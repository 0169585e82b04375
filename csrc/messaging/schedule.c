#include "messaging/schedule.h"

static void begin(ost_msg_schedule *schedule, ost_msg_lane *lane, ost_request *request)
{
    const ost_transport_params *params = lane->inflight->params;
    lane->request = request;
    /* A pair always compares its calls. That costs one small message, and if the peer never makes
     * the matching call, nothing is left in flight. */
    if (params->pairwise) {
        lane->phase = OST_MSG_COMPARING;
        return;
    }
    schedule->digest_op = ost_msg_digest_op(request, &schedule->digest);
    lane->phase = params->check ? OST_MSG_SUMMING_DIGESTS : OST_MSG_WORKING;
    if (!params->check)
        schedule->uncompared += schedule->digest.calls;
}

static ost_step advance_phase(ost_msg_schedule *schedule, ost_msg_lane *lane, ost_error *error)
{
    const bool sums_digests = lane->phase == OST_MSG_SUMMING_DIGESTS;
    const ost_op *op = sums_digests ? &schedule->digest_op : &lane->request->op;
    if (lane->phase == OST_MSG_COMPARING)
        return ost_msg_run(ost_msg_compare, lane->inflight, op, &lane->cursor, error);
    if (schedule->uses_hierarchy && ost_msg_hierarchy_suits(&schedule->hierarchy, op))
        return ost_msg_hierarchy_advance(&schedule->hierarchy, lane->inflight, op, error);
    const ost_msg_algorithm algorithm = sums_digests && op->size == 2
                                            ? ost_msg_reduce_by_swapping
                                            : ost_msg_choose(lane->inflight->library, op);
    return ost_msg_run(algorithm, lane->inflight, op, &lane->cursor, error);
}

ost_step ost_msg_advance(ost_msg_schedule *schedule, ost_request *request, ost_error *error)
{
    ost_msg_lane *lane = &schedule->lanes[request->op.kind == OST_RECV];
    if (!lane->request)
        begin(schedule, lane, request);
    const ost_step step = advance_phase(schedule, lane, error);
    if (step != OST_STEP_FINISHED)
        return step;
    lane->cursor = (ost_msg_cursor){0};
    if (lane->phase == OST_MSG_SUMMING_DIGESTS &&
        ost_digest_agreement(schedule->digest) != OST_CALLS_AGREE) {
        lane->phase = OST_MSG_COMPARING;
        return OST_STEP_ADVANCED;
    }
    /* A comparison is a barrier too. */
    if (lane->phase != OST_MSG_WORKING && !request->compare_only &&
        request->op.kind != OST_BARRIER) {
        lane->phase = OST_MSG_WORKING;
        return OST_STEP_ADVANCED;
    }
    lane->request = NULL;
    return OST_STEP_FINISHED;
}
