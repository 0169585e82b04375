/* The OOB thread, which sends and receives the channel's messages through a store transport. It may
 * block in the transport. */
#ifndef OST_BOOTSTRAP_OOB_THREAD_H
#define OST_BOOTSTRAP_OOB_THREAD_H

#include "bootstrap/oob.h"

typedef struct ost_store_transport {
    /* The address that `rank` published last, or 0. */
    ost_status (*find)(struct ost_store_transport *transport, int32_t rank, uint64_t *address,
                       ost_error *error);
    /* A message to an address that is no longer read may be dropped. */
    ost_status (*post)(struct ost_store_transport *transport, int32_t rank, uint64_t address,
                       const void *bytes, size_t length, ost_error *error);
    /* Passes each message that has arrived to ost_oob_receive. */
    ost_status (*collect)(struct ost_store_transport *transport, ost_oob *oob, ost_error *error);
    /* The job needs the channel only if some rank is on another host. */
    bool is_fallback;
} ost_store_transport;

OST_CHECKED ost_status ost_oob_receive(ost_oob *oob, const void *bytes, size_t length,
                                       ost_error *error);

/* Collects and sends once. */
OST_CHECKED ost_status ost_oob_progress(ost_oob *oob, ost_store_transport *transport, int64_t now,
                                        ost_error *error);

/* Calls ost_oob_progress until the channel is closed or has failed, or with a transport that
 * `is_fallback`, until every rank has proved to be node-local. */
void ost_oob_thread_run(ost_oob *oob, ost_store_transport *transport);

#endif
