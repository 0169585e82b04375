#include "messaging/inflight.h"

#include <stdlib.h>

ost_status ost_msg_inflight_add(ost_msg_inflight *inflight, const ost_msg_call *call,
                                ost_error *error)
{
    OST_TRY(inflight->library->start(inflight, call, error));
    inflight->started++;
    return OST_OK;
}

static int32_t position_of(const ost_msg_inflight *inflight, int32_t peer)
{
    return inflight->participants ? inflight->participants[peer] : peer;
}

ost_status ost_msg_inflight_send(ost_msg_inflight *inflight, const void *data, size_t bytes,
                                 int32_t to, int tag, ost_error *error)
{
    const ost_msg_call call = {.kind = OST_MSG_SEND,
                               .input = data,
                               .count = (int)bytes,
                               .peer = position_of(inflight, to),
                               .tag = tag};
    return ost_msg_inflight_add(inflight, &call, error);
}

ost_status ost_msg_inflight_receive(ost_msg_inflight *inflight, void *data, size_t bytes,
                                    int32_t from, int tag, ost_error *error)
{
    const ost_msg_call call = {.kind = OST_MSG_RECV,
                               .output = data,
                               .count = (int)bytes,
                               .peer = position_of(inflight, from),
                               .tag = tag};
    return ost_msg_inflight_add(inflight, &call, error);
}

ost_status ost_msg_inflight_all_gather(ost_msg_inflight *inflight, char *data, size_t bytes,
                                       ost_error *error)
{
    if (inflight->library->has_collectives) {
        const ost_msg_call call = {.kind = OST_MSG_ALL_GATHER, .output = data, .count = (int)bytes};
        return ost_msg_inflight_add(inflight, &call, error);
    }
    const int32_t own = inflight->params->position;
    for (int32_t member = 0; member < inflight->params->size; member++) {
        if (member == own)
            continue;
        OST_TRY(ost_msg_inflight_receive(inflight, data + (size_t)member * bytes, bytes, member,
                                         OST_MSG_TAG_DATA, error));
        OST_TRY(ost_msg_inflight_send(inflight, data + (size_t)own * bytes, bytes, member,
                                      OST_MSG_TAG_DATA, error));
    }
    return OST_OK;
}

ost_step ost_msg_inflight_test(ost_msg_inflight *inflight, ost_error *error)
{
    const ost_step step =
        inflight->started ? inflight->library->test(inflight, error) : OST_STEP_FINISHED;
    if (step == OST_STEP_FINISHED)
        inflight->started = 0;
    return step;
}

ost_status ost_msg_inflight_reserve(ost_msg_inflight *inflight, size_t bytes, ost_error *error)
{
    if (bytes <= inflight->scratch_bytes)
        return OST_OK;
    char *grown = realloc(inflight->scratch, bytes);
    if (!grown)
        return ost_fail_memory(error);
    inflight->scratch = grown;
    inflight->scratch_bytes = bytes;
    return OST_OK;
}
