#include "bootstrap/store_rendezvous.h"

#include <stdlib.h>
#include <string.h>

static ost_oob_header header_of(const ost_store_rendezvous *rendezvous)
{
    return (ost_oob_header){
        .tag = rendezvous->tag,
        .values = {rendezvous->session_id, rendezvous->epoch, rendezvous->last_failed}};
}

/* Messages from an epoch that has failed are dropped. Those whose sender knows that this epoch has
 * failed are left for the next one. */
static ost_oob_message *take(const ost_store_rendezvous *rendezvous)
{
    for (;;) {
        ost_oob_message *message =
            ost_oob_take_below(rendezvous->oob, rendezvous->tag, rendezvous->epoch);
        if (!message || message->header.values[1] > rendezvous->last_failed)
            return message;
        free(message);
    }
}

/* An id that finds no room is simply not used. */
static void keep_offer(ost_store_rendezvous *rendezvous, const ost_oob_message *message)
{
    if (message->body_bytes != OST_UNIQUE_ID_BYTES || rendezvous->id_count == OST_MAX_UNIQUE_IDS)
        return;
    if (!rendezvous->ids && (rendezvous->ids = calloc(OST_MAX_UNIQUE_IDS, OST_UNIQUE_ID_BYTES)))
        rendezvous->id_count = 1;
    if (rendezvous->ids)
        memcpy(rendezvous->ids + (size_t)rendezvous->id_count++ * OST_UNIQUE_ID_BYTES,
               message->body, OST_UNIQUE_ID_BYTES);
}

static void read_answer(ost_store_rendezvous *rendezvous, const ost_oob_message *message,
                        char unique_id[OST_UNIQUE_ID_BYTES])
{
    const size_t count = message->body_bytes / OST_UNIQUE_ID_BYTES;
    if (message->body_bytes % OST_UNIQUE_ID_BYTES || count < 1 || count > OST_MAX_UNIQUE_IDS ||
        rendezvous->session_id)
        return;
    if (count > 1 && !rendezvous->ids &&
        !(rendezvous->ids = calloc(OST_MAX_UNIQUE_IDS, OST_UNIQUE_ID_BYTES)))
        return;
    if (count > 1) {
        memcpy(rendezvous->ids, message->body, message->body_bytes);
        rendezvous->id_count = (int32_t)count;
    }
    memcpy(unique_id, message->body, OST_UNIQUE_ID_BYTES);
    rendezvous->session_id = message->header.values[0];
}

bool ost_store_rendezvous_advance(ost_store_rendezvous *rendezvous, const char *offered,
                                  char unique_id[OST_UNIQUE_ID_BYTES])
{
    ost_oob_message *message;
    if (rendezvous->position == 0) {
        for (; (message = take(rendezvous)); free(message)) {
            rendezvous->arrivals++;
            keep_offer(rendezvous, message);
        }
        return rendezvous->arrivals >= rendezvous->size - 1;
    }
    if (!rendezvous->written)
        ost_oob_send(rendezvous->oob, rendezvous->members[0].rank, header_of(rendezvous), offered,
                     offered ? OST_UNIQUE_ID_BYTES : 0);
    rendezvous->written = true;
    message = take(rendezvous);
    if (message)
        read_answer(rendezvous, message, unique_id);
    free(message);
    return rendezvous->session_id != 0;
}

void ost_store_rendezvous_complete(ost_store_rendezvous *rendezvous,
                                   const char unique_id[OST_UNIQUE_ID_BYTES])
{
    rendezvous->session_id = ost_oob_new_tag(rendezvous->oob) | 1U;
    const ost_oob_header header = header_of(rendezvous);
    const char *ids =
        rendezvous->ids ? memcpy(rendezvous->ids, unique_id, OST_UNIQUE_ID_BYTES) : unique_id;
    const size_t count = rendezvous->ids ? (size_t)rendezvous->id_count : 1;
    for (int32_t member = 1; member < rendezvous->size; member++)
        ost_oob_send(rendezvous->oob, rendezvous->members[member].rank, header, ids,
                     count * OST_UNIQUE_ID_BYTES);
}

void ost_store_rendezvous_leave(const ost_store_rendezvous *rendezvous, const uint64_t calls[2])
{
    const ost_oob_header header = {.tag = rendezvous->session_id,
                                   .values = {calls[0], calls[1], (uint64_t)rendezvous->position}};
    const int32_t described = rendezvous->position == 0 ? rendezvous->size : 1;
    for (int32_t member = 0; rendezvous->session_id && member < described; member++)
        if (member != rendezvous->position)
            ost_oob_send(rendezvous->oob, rendezvous->members[member].rank, header, NULL, 0);
}

int32_t ost_store_rendezvous_find_departed(ost_store_rendezvous *rendezvous, bool lane,
                                           uint64_t number)
{
    if (!rendezvous->session_id)
        return -1;
    for (ost_oob_message *message;
         (message = ost_oob_take(rendezvous->oob, rendezvous->session_id)); free(message)) {
        const uint64_t *values = message->header.values;
        for (size_t i = 0; i < 2 && values[2] < (uint64_t)rendezvous->size; i++) {
            if (!rendezvous->departed[i] || values[i] < rendezvous->departed_after[i]) {
                rendezvous->departed[i] = (int32_t)values[2] + 1;
                rendezvous->departed_after[i] = values[i];
            }
        }
    }
    return rendezvous->departed_after[lane] < number ? rendezvous->departed[lane] - 1 : -1;
}
