#include "backends/store/bypass.h"

#include <stdlib.h>

#include "comm/comm.h"

/* A member that has finished this call may already have recalled the next. */
static bool take_recalls(const ost_transport_params *params, const ost_request *request)
{
    const uint64_t tag = ost_session_tag(params->session_id, OST_STORE_TAG_RECALL);
    bool found = false;
    for (ost_oob_message *message;
         (message = ost_oob_take_below(params->oob, tag, request->number + 1)); free(message))
        found = true;
    return found;
}

static void recall(const ost_transport_params *params, const ost_request *request)
{
    const ost_oob_header header = {.tag = ost_session_tag(params->session_id, OST_STORE_TAG_RECALL),
                                   .values[2] = request->number};
    const int32_t recipients = params->position == 0 ? params->size : 1;
    for (int32_t member = 0; member < recipients; member++)
        if (member != params->position)
            ost_oob_send(params->oob, params->members[member].rank, header, NULL, 0);
}

ost_step ost_store_bypass_advance(ost_store_bypass *bypass, const ost_transport_params *params,
                                  ost_request *request)
{
    if (request->bypass == OST_BYPASS_WANTED)
        request->bypass = bypass->is_agreed ? OST_BYPASS_GRANTED : OST_BYPASS_OFFERED;
    if (!bypass->is_agreed)
        return OST_STEP_ADVANCED;
    if (request->bypass == OST_BYPASS_DONE)
        return OST_STEP_FINISHED;
    if (request->bypass == OST_BYPASS_AGREED)
        return OST_STEP_BLOCKED;
    bypass->was_recalled |= take_recalls(params, request);
    if (request->bypass != OST_BYPASS_NONE) {
        request->bypass = bypass->was_recalled ? OST_BYPASS_RECALLED : OST_BYPASS_GRANTED;
        return OST_STEP_BLOCKED;
    }
    if (params->position == 0 || !bypass->was_recalled)
        recall(params, request);
    *bypass = (ost_store_bypass){0};
    return OST_STEP_ADVANCED;
}

ost_store_vote ost_store_bypass_vote(const ost_request *request)
{
    if (request->comm->job->refuses_bypass)
        return OST_VOTE_NEVER;
    return request->bypass == OST_BYPASS_OFFERED ? OST_VOTE_FOR : OST_VOTE_NOT_NOW;
}

bool ost_store_bypass_settle(ost_store_bypass *bypass, const ost_transport_params *params,
                             ost_request *request, uint64_t outcome)
{
    if (outcome == OST_VOTE_NEVER)
        request->comm->job->refuses_bypass = true;
    bypass->is_agreed = outcome == OST_VOTE_FOR && request->bypass == OST_BYPASS_OFFERED;
    request->bypass = bypass->is_agreed ? OST_BYPASS_AGREED : OST_BYPASS_NONE;
    /* Those that led here have all come, each before its sender's part of this call. */
    if (!bypass->is_agreed)
        take_recalls(params, request);
    return bypass->is_agreed;
}
