/* The calls of a message-passing library that one operation has in flight, and the scratch memory
 * that they use. */
#ifndef OST_MESSAGING_INFLIGHT_H
#define OST_MESSAGING_INFLIGHT_H

#include "comm/backend.h"

/* Messages between two members with one tag arrive in order. */
enum { OST_MSG_TAG_DATA, OST_MSG_TAG_SEND, OST_MSG_TAG_RECV, OST_MSG_TAG_UNUSED };

/* Starts the message of a mismatch that is found although calls are not compared. */
#define OST_MSG_UNCHECKED_MISMATCH \
    "the members made different calls (remove check=False to see how they differ): "

/* One non-blocking call. */
typedef struct {
    enum {
        OST_MSG_SEND,
        OST_MSG_RECV,
        OST_MSG_BARRIER,
        OST_MSG_BROADCAST,
        OST_MSG_ALL_GATHER,
        OST_MSG_ALL_REDUCE
    } kind;
    const void *input; /* of a collective: NULL if it is in place */
    void *output;
    int count; /* bytes, except in an all-reduce */
    int peer;  /* or root */
    int tag;
    ost_type type;
    ost_redop redop;
} ost_msg_call;

typedef struct ost_msg_inflight ost_msg_inflight;

/* A library. None of its functions waits for a peer. */
typedef struct {
    /* If not, it gets only sends and receives, and the members' calls must have been compared. */
    bool has_collectives;
    /* A longer message takes longer than its parts would. */
    size_t eager_bytes;
    /* The call may be held back until `test`. */
    ost_status (*start)(ost_msg_inflight *inflight, const ost_msg_call *call, ost_error *error);
    /* OST_STEP_FINISHED once all the calls that were started have finished. */
    ost_step (*test)(ost_msg_inflight *inflight, ost_error *error);
    /* Optional: whether OST_MSG_ALL_REDUCE takes this type and reduction. */
    bool (*reduces)(ost_type type, ost_redop redop);
    /* Optional: lets the library make progress on all of the process's calls. */
    ost_status (*progress)(ost_msg_inflight *inflight, ost_error *error);
} ost_msg_library;

/* A backend makes this the first field of its own state. Set the first block of fields and zero the
 * rest. Free `scratch` once nothing is in flight. */
struct ost_msg_inflight {
    const ost_msg_library *library;
    const ost_transport_params *params;

    /* If not NULL, sends and receives name their peers by an index into these positions. */
    const int32_t *participants;
    int started;
    char *scratch;
    size_t scratch_bytes;
};

OST_CHECKED ost_status ost_msg_inflight_add(ost_msg_inflight *inflight, const ost_msg_call *call,
                                            ost_error *error);

/* Sizes must fit in an int. */
OST_CHECKED ost_status ost_msg_inflight_send(ost_msg_inflight *inflight, const void *data,
                                             size_t bytes, int32_t to, int tag, ost_error *error);
OST_CHECKED ost_status ost_msg_inflight_receive(ost_msg_inflight *inflight, void *data,
                                                size_t bytes, int32_t from, int tag,
                                                ost_error *error);
/* In place: `data` has `bytes` for each member. */
OST_CHECKED ost_status ost_msg_inflight_all_gather(ost_msg_inflight *inflight, char *data,
                                                   size_t bytes, ost_error *error);

/* OST_STEP_FINISHED once nothing is in flight. */
ost_step ost_msg_inflight_test(ost_msg_inflight *inflight, ost_error *error);

/* Makes `scratch` at least this large. Its contents are kept. Nothing may be in flight. */
OST_CHECKED ost_status ost_msg_inflight_reserve(ost_msg_inflight *inflight, size_t bytes,
                                                ost_error *error);

#endif
