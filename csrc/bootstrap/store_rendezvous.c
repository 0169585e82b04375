#include "bootstrap/store_rendezvous.h"

#include <stdlib.h>
#include <string.h>

static ost_oob_header header_of(const ost_store_rendezvous *store_rendezvous)
{
    return (ost_oob_header){.tag = store_rendezvous->tag,
                            .values = {store_rendezvous->session_id, store_rendezvous->number,
                                       store_rendezvous->last_failed}};
}

/* Letters from a communicator that has failed are dropped. Those whose writer knows that this one
 * has are left for the next. */
static ost_oob_message *take(const ost_store_rendezvous *store_rendezvous)
{
    for (;;) {
        ost_oob_message *message = ost_oob_take_below(store_rendezvous->oob, store_rendezvous->tag,
                                                      store_rendezvous->number);
        if (!message || message->header.values[1] > store_rendezvous->last_failed)
            return message;
        free(message);
    }
}

bool ost_store_rendezvous_advance(ost_store_rendezvous *store_rendezvous,
                                  char unique_id[OST_UNIQUE_ID_BYTES])
{
    ost_oob_message *message;
    if (store_rendezvous->position == 0) {
        for (; (message = take(store_rendezvous)); free(message))
            store_rendezvous->arrivals++;
        return store_rendezvous->arrivals >= store_rendezvous->size - 1;
    }
    if (!store_rendezvous->written)
        ost_oob_send(store_rendezvous->oob, store_rendezvous->members[0].rank,
                     header_of(store_rendezvous), NULL, 0);
    store_rendezvous->written = true;
    message = take(store_rendezvous);
    if (message && message->body_bytes == OST_UNIQUE_ID_BYTES) {
        memcpy(unique_id, message->body, OST_UNIQUE_ID_BYTES);
        store_rendezvous->session_id = message->header.values[0];
    }
    free(message);
    return store_rendezvous->session_id != 0;
}

void ost_store_rendezvous_complete(ost_store_rendezvous *store_rendezvous,
                                   const char unique_id[OST_UNIQUE_ID_BYTES])
{
    store_rendezvous->session_id = ost_oob_new_tag(store_rendezvous->oob) | 1U;
    const ost_oob_header header = header_of(store_rendezvous);
    for (int32_t member = 1; member < store_rendezvous->size; member++)
        ost_oob_send(store_rendezvous->oob, store_rendezvous->members[member].rank, header,
                     unique_id, OST_UNIQUE_ID_BYTES);
}

void ost_store_rendezvous_leave(const ost_store_rendezvous *store_rendezvous,
                                const uint64_t calls[2])
{
    const ost_oob_header header = {
        .tag = store_rendezvous->session_id,
        .values = {calls[0], calls[1], (uint64_t)store_rendezvous->position}};
    const int32_t told = store_rendezvous->position == 0 ? store_rendezvous->size : 1;
    for (int32_t member = 0; store_rendezvous->session_id && member < told; member++)
        if (member != store_rendezvous->position)
            ost_oob_send(store_rendezvous->oob, store_rendezvous->members[member].rank, header,
                         NULL, 0);
}

int32_t ost_store_rendezvous_find_departed(ost_store_rendezvous *store_rendezvous, bool lane,
                                           uint64_t number)
{
    if (!store_rendezvous->session_id)
        return -1;
    for (ost_oob_message *message;
         (message = ost_oob_take(store_rendezvous->oob, store_rendezvous->session_id));
         free(message)) {
        const uint64_t *values = message->header.values;
        for (size_t i = 0; i < 2 && values[2] < (uint64_t)store_rendezvous->size; i++) {
            if (!store_rendezvous->departed[i] || values[i] < store_rendezvous->departed_after[i]) {
                store_rendezvous->departed[i] = (int32_t)values[2] + 1;
                store_rendezvous->departed_after[i] = values[i];
            }
        }
    }
    return store_rendezvous->departed_after[lane] < number ? store_rendezvous->departed[lane] - 1
                                                           : -1;
}
