/* Lets a group's barriers and objects bypass the store, while all members can carry them on their
 * devices. This decides which way each call goes; python/collectives/bypass.h carries it.
 *
 * Every call through the store carries a vote. If all members vote for the bypass, the reply holds
 * no data, whose size grows with the square of the group's. That call and each later one that wants
 * it is granted it, and waits in its lane while its caller works. The first call that some member
 * cannot carry ends the bypass: that member tells the first member, which recalls the others, and
 * the call goes through the store on all of them. No member can have finished it on a device, as
 * that takes every member. */
#ifndef OST_BACKENDS_STORE_BYPASS_H
#define OST_BACKENDS_STORE_BYPASS_H

#include "comm/backend.h"

/* For ost_session_tag. */
enum { OST_STORE_TAG_RECALL = 8 };

/* The highest of the members' votes is the outcome. */
typedef enum { OST_VOTE_FOR, OST_VOTE_NOT_NOW, OST_VOTE_NEVER } ost_store_vote;

typedef struct {
    bool is_agreed, was_recalled;
} ost_store_bypass;

/* OST_STEP_ADVANCED if the request is to go through the store. */
ost_step ost_store_bypass_advance(ost_store_bypass *bypass, const ost_transport_params *params,
                                  ost_request *request);

ost_store_vote ost_store_bypass_vote(const ost_request *request);

/* For a collective whose reply has come. True if it is to bypass the store, and so is not over. */
bool ost_store_bypass_settle(ost_store_bypass *bypass, const ost_transport_params *params,
                             ost_request *request, uint64_t outcome);

#endif
